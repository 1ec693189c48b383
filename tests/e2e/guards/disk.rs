//! Functions that write too much, or in the wrong place.

use std::path::Path;
use std::process::Command;

use levada_rig::Containerd;
use serde_json::json;

use crate::harness::{Cluster, Finish, User, assert_says, in_both_runtimes, isolated, under_load};

const PYTHON: &str = r#"
import itertools, os, tempfile, time

def write(how, mib):
    folder = os.environ["TMPDIR"]
    if how == "files":
        for number in itertools.count():
            open(f"{folder}/{number}", "w").close()
    with tempfile.TemporaryFile() if how == "deleted" else open(f"{folder}/file", "wb") as file:
        for _ in range(mib):
            file.write(bytes(1 << 20))
            time.sleep(0.002)
        time.sleep(0.5)
    return mib

def save():
    open("results.db", "w").close()
"#;

fn workflow(settings: &str) -> String {
    format!("functions: {{f: {{{settings}}}}}\nsteps: [{{call: f, with: '${{ input }}'}}]")
}

#[test]
fn a_function_that_fills_the_disk_fails_alone() {
    // This builds the rig's image, which cannot be done without a network.
    let has_containers = Containerd::start().is_some();
    isolated(|| {
        let disk = tempfile::tempdir().unwrap();
        let small = ["-t", "tmpfs", "-o", "size=200m,nr_inodes=200k", "none"];
        Command::new("mount").args(small).arg(disk.path()).ends_with(0);
        fill_the_disk(User::new(), "process", disk.path());
        if let Some(containerd) = has_containers.then(Containerd::start).flatten() {
            fill_the_disk(User::with(&containerd), "containerd", disk.path());
        }
        Command::new("umount").arg("--lazy").arg(disk.path()).ends_with(0);
    });
}

fn fill_the_disk(user: User, runtime: &str, disk: &Path) {
    let mut cluster = Cluster::of(user, runtime, 0, "", "");
    let data_dir = tempfile::tempdir_in(disk).unwrap();
    std::os::unix::fs::symlink(data_dir.path(), cluster.user.path("n0")).unwrap();
    cluster.add_agent();
    let handler = "handler: main.write, memory: 1Gi";
    cluster.deploy("any", &workflow(handler), PYTHON);
    cluster.deploy("small", &workflow(&format!("{handler}, disk: 10Mi")), PYTHON);
    cluster.deploy("large", &workflow(&format!("{handler}, disk: 1Ti")), PYTHON);
    cluster.deploy("quick", "steps: [{value: '${ input }'}]", "");
    let api = cluster.agent(0);
    let input = |how, mib| json!({"how": how, "mib": mib});
    let first = api.run("quick", &json!(1));
    let bystander = |number| match number {
        0 => assert_eq!(api.output("small", &input("named", 5)), 5),
        _ => {
            assert_eq!(api.output("quick", &json!(2)), 2);
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    };
    under_load(2, bystander, || {
        assert_eq!(api.output("any", &input("named", 60)), 60);
        assert_eq!(api.output("large", &input("named", 130)), 130);
        for (workflow, how, mib, cause) in [
            ("small", "named", 20, "more than its `disk` of 10 MiB"),
            ("small", "deleted", 20, "more than its `disk` of 10 MiB"),
            ("any", "named", 300, "more than the node's disk can spare"),
            ("any", "deleted", 300, "more than the node's disk can spare"),
            ("large", "named", 300, "more than the node's disk can spare"),
        ] {
            assert_says(
                api.error(workflow, &input(how, mib))["message"].as_str().unwrap(),
                &[cause],
            );
        }
        assert_says(
            api.error("any", &input("files", 0))["message"].as_str().unwrap(),
            &["can spare"],
        );
    });
    assert_eq!(api.get(&format!("/v1/runs/{}", first["id"].as_str().unwrap())).json(200), first);
    cluster.agents[0] = None;
}

fn writes_fail(user: &User, runtime: &str) {
    user.workflow("python", &workflow("handler: main.save"), PYTHON);
    user.workflow("shell", &workflow("command: [touch, results.db]"), "");
    let (_dev, api) = user.dev(&format!("python shell --runtime {runtime}"));
    for workflow in ["python", "shell"] {
        assert_says(
            api.error(workflow, &json!({}))["message"].as_str().unwrap(),
            &["Read-only file system"],
        );
    }
}

#[test]
fn a_deployed_folder_is_read_only() {
    let user = User::not_root();
    if !user
        .command("unshare")
        .args(["--map-root-user", "--mount", "true"])
        .status()
        .unwrap()
        .success()
    {
        return levada_rig::skip("this host allows no user namespaces");
    }
    writes_fail(&user, "process");
    in_both_runtimes(writes_fail);
    let user = User::new();
    user.workflow("python", &workflow("handler: main.save"), PYTHON);
    user.levada("run python").ends_with(0);
    assert!(user.path("python/results.db").exists(), "`run` works in the user's own folder");
}
