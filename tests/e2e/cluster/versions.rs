use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Finish, assert_says, eventually, under_load};

const YAML: &str = "
defaults: {handler: main.f}
functions: {a: {}, b: {}, c: {}}
steps: [{call: a}, {call: b}, {call: c}]
output: ['${ a }', '${ b }', '${ c }']
";

fn code(version: usize) -> String {
    format!("import time\ndef f():\n    time.sleep(0.003)\n    return {version}")
}

#[test]
fn fifty_deploys_under_load_fail_no_run_mix_no_versions_and_leave_nothing() {
    let cluster = Cluster::start(3, "", "");
    let mut last = cluster.deploy("app", YAML, &code(0));
    let (deployed, runs) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let agents = [0, 1, 2].map(|number| cluster.agent(number));
    let client = |number: usize| {
        let oldest = deployed.load(Ordering::SeqCst);
        let output = agents[number].output("app", &json!({}));
        assert!(output[0] == output[1] && output[1] == output[2], "{output}");
        assert!(output[0].as_u64().unwrap() >= oldest as u64, "{output} after version {oldest}");
        runs.fetch_add(1, Ordering::Relaxed);
    };
    under_load(3, client, || {
        for version in 1..=50 {
            last = cluster.deploy("app", YAML, &code(version));
            deployed.store(version, Ordering::SeqCst);
        }
    });
    assert!(runs.into_inner() > 150);

    let last = last.split_whitespace().last().unwrap();
    let is_old = |pid: &i32| {
        std::fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|dir| !dir.ends_with(last))
    };
    eventually("the old instances' end", || {
        (!cluster.user.instances().iter().any(is_old)).then_some(())
    });
    assert!(cluster.user.instances().len() >= 3);
    let entries = |dir: &str| std::fs::read_dir(cluster.user.path(dir)).unwrap().count();
    let kept = || ["n0/packs", "n1/work/versions", "controller/packs"].map(entries);
    eventually("the old files' end", || (kept() == [1, 1, 10]).then_some(()));
    assert_eq!(agents.map(|agent| agent.metric("packs_fetched_total", &[])), [51.0; 3]);
}

#[test]
fn a_version_is_its_contents_less_what_is_ignored() {
    let cluster = Cluster::start(1, "", "");
    let python = "import glob, os\ndef f(): return sorted(glob.glob('**', recursive=True) + glob.glob('.env'))";
    let user = &cluster.user;
    user.write("app/.levadaignore", "\u{feff}*.log\r\n/big data/\r\n!.env\r\n!keep.log");
    ["keep.log", "a.log", "big data/x", "lib/é.txt", ".env", ".git/HEAD", "venv/pyvenv.cfg"]
        .into_iter()
        .for_each(|name| user.write(&format!("app/{name}"), "x"));
    std::os::unix::fs::symlink(".", user.path("app/loop")).unwrap();
    let first = cluster.deploy("app", YAML, python);
    let files = json!([".env", "keep.log", "levada.yaml", "lib", "lib/é.txt", "main.py"]);
    assert_eq!(cluster.levada("invoke app").json()[0], files);

    let state = || {
        (
            cluster.api().get("/v1/workflows/app/plan").json(200),
            cluster.agent(0).metric("cold_starts_total", &[]),
        )
    };
    let before = state();
    user.write("app/b.log", "ignored");
    assert_eq!(cluster.deploy("app", YAML, python), first.replace('\n', " (unchanged)\n"));
    assert_eq!(state(), before);

    user.write("app/.levadaignore", "main.py\n.env");
    assert_says(&cluster.levada("deploy app").fails(2), &["needs main.py", ".levadaignore"]);
    for misread in [&b"\xff\xfe.\0e\0n\0v\0"[..], b".\0e\0n\0v\0", b"*.log\r.env\r"] {
        user.write("app/.levadaignore", misread);
        assert_says(&cluster.levada("deploy app").fails(2), &[".levadaignore", "UTF-8"]);
    }
}

#[test]
fn a_version_that_cannot_start_is_refused_and_others_can_be_gone_back_to() {
    let cluster = Cluster::start(2, "", "");
    let version = || cluster.agent(1).output("app", &json!({}))[0].clone();
    let first = cluster.deploy("app", YAML, &code(1));
    cluster.deploy("app", YAML, &code(2));
    cluster.user.workflow("app", YAML, &format!("import no_such_package\n{}", code(3)));
    let mut through_an_agent =
        cluster.levada(&format!("deploy app --url {}", cluster.agent(0).url));
    assert_says(
        &through_an_agent.fails(1),
        &["cannot load `main.f`", "no_such_package", "main.py\", line 1"],
    );
    assert_eq!(version(), 2);

    assert_eq!(cluster.levada("rollback app").ends_with(0).0, first);
    assert_eq!(version(), 1);
    assert_says(
        &cluster.levada("workflows").ends_with(0).0,
        &first.split_whitespace().collect::<Vec<_>>(),
    );
    assert_says(&cluster.levada("rollback app").fails(1), &["no earlier version"]);

    cluster.levada("delete app").ends_with(0);
    assert_eq!(cluster.levada("workflows --json").json(), json!({"workflows": []}));
    for command in ["invoke app", "delete app", "plan app", "rollback app"] {
        assert_says(&cluster.levada(command).fails(1), &["no workflow `app`"]);
    }
    eventually("the end of instances and templates", || {
        cluster.user.pids_of("/sdk/").is_empty().then_some(())
    });
}

#[test]
fn an_upload_is_a_tar_of_plain_files_that_stay_in_their_folder() {
    let cluster = Cluster::start(1, "", "");
    let upload = |workflow: &str, name: &str, kind: tar::EntryType| {
        let mut tar = tar::Builder::new(Vec::new());
        let (yaml, python) = (format!("name: app\n{YAML}"), code(1));
        let plain = tar::EntryType::Regular;
        for (name, kind, text) in
            [("./levada.yaml", plain, &*yaml), ("main.py", plain, &python), (name, kind, "")]
        {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(kind);
            header.set_size(text.len() as u64);
            header.set_mode(0o644);
            header.set_cksum();
            tar.append(&header, text.as_bytes()).unwrap();
        }
        cluster.agent(0).send(
            "PUT",
            &format!("/v1/workflows/{workflow}"),
            "application/x-tar",
            &tar.into_inner().unwrap(),
        )
    };
    for (workflow, name, kind, why) in [
        ("app", "../../escaped", tar::EntryType::Regular, "outside the folder"),
        ("app", "link", tar::EntryType::Link, "not a plain file"),
        ("other", "data", tar::EntryType::Regular, "names it `app`"),
    ] {
        assert_says(upload(workflow, name, kind).json(400)["detail"].as_str().unwrap(), &[why]);
    }
    assert_eq!(cluster.api().send("PUT", "/v1/workflows/app", "", &[7; 2000]).status, 400);
    assert_eq!(upload("app", "data", tar::EntryType::Regular).json(200)["changed"], true);
    assert_eq!(cluster.levada("invoke app").json(), json!([1, 1, 1]));
}

#[test]
fn a_deploy_that_is_stuck_gives_way_to_a_lost_node_and_to_the_next_deploy() {
    let mut cluster = Cluster::start(3, "", "");
    cluster.deploy("app", YAML, &code(1));
    cluster.user.workflow(
        "app",
        YAML,
        &format!("import time\nprint('stuck')\ntime.sleep(1000)\n{}", code(2)),
    );
    let mut stuck = cluster.user.spawn(&mut cluster.levada("deploy app"));
    cluster.agents[2].as_mut().unwrap().wait_for("stuck");
    cluster.agents[2] = None;
    cluster.wait_for_plan("app", |plan| !Cluster::nodes_of(plan).contains("n2"));
    assert_eq!(cluster.agent(0).output("app", &json!({})), json!([1, 1, 1]));

    cluster.deploy("app", YAML, &code(3));
    assert_eq!(stuck.wait().code(), Some(1));
    assert_says(&stuck.log(), &["a later change took its place"]);
    assert_eq!(cluster.agent(0).output("app", &json!({})), json!([3, 3, 3]));
}

#[test]
fn versions_are_listed_with_their_tokens_and_a_guarded_rollback_is_safe_to_repeat() {
    let mut cluster = Cluster::start(1, "", "");
    let (token, _) =
        cluster.levada("token create --role deploy --name ci --workflow a*").ends_with(0);
    let team = Api::new(&cluster.agent(0).url, token.trim());
    let own = team.get("/v1/token").json(200);
    assert_eq!([&own["name"], &own["role"], &own["workflow"]], ["ci", "deploy", "a*"]);
    let [first, second, third, fourth] = [1, 2, 3, 4].map(|number| {
        cluster.user.workflow("app", &format!("steps: [{{value: {number}}}]"), "");
        let said = cluster.levada("deploy app").env("LEVADA_TOKEN", token.trim()).ends_with(0).0;
        said.split_whitespace().last().unwrap().to_owned()
    });
    cluster.controller = None;
    assert_eq!(team.get("/v1/token").json(200), own);
    cluster.start_controller();
    let kept = |field: &str| {
        let list = cluster.levada("versions app --json").json();
        Value::from_iter(list["versions"].as_array().unwrap().iter().map(|it| it[field].clone()))
    };
    assert_eq!(kept("version"), json!([fourth, third, second, first]));
    assert_eq!(kept("active"), json!([true, false, false, false]));
    assert_eq!(kept("token_id"), json!(vec![&own["id"]; 4]));
    assert_says(&cluster.levada("versions app").ends_with(0).0, &["active", &first, "(ci)"]);
    assert_says(&cluster.levada("versions none").fails(1), &["no workflow `none`"]);

    let once = format!("/v1/workflows/app/rollback?from={fourth}");
    eventually("the agent to reconnect", || {
        (team.get("/v1/workflows/app/versions").status == 200).then_some(())
    });
    assert_eq!(team.post(&once, &json!({})).json(200)["version"], third);
    assert_says(&team.post(&once, &json!({})).json(409).to_string(), &[&third]);
    assert_says(&cluster.levada("rollback app --to").arg(&fourth).fails(1), &["has no version"]);
    let mut to_first = cluster.levada(&format!("rollback app --to {first}"));
    assert_eq!(to_first.ends_with(0).0, format!("app {first}\n"));
    assert_eq!(to_first.ends_with(0).0, format!("app {first} (unchanged)\n"));
    assert_eq!(team.output("app", &json!({})), 1);
    assert_eq!((kept("version"), kept("token_name")), (json!([first]), json!([null])));
    assert_eq!(cluster.levada("audit").ends_with(0).0.matches("rollback").count(), 2);
}
