use serde_json::json;

use crate::harness::{Cluster, Finish, User, assert_says, eventually, in_both_runtimes};

const YAML: &str =
    "functions: {f: {handler: main.f}, g: {command: [python3, -c, 'import six; print(1)']}}
steps: [{call: g}, {call: f}]";
const PYTHON: &str = "import six\ndef f(): return six.__version__";

fn installs(cluster: &Cluster) -> usize {
    cluster.agents[0].as_ref().unwrap().log().matches("installing requirements.txt").count()
}

#[test]
fn requirements_are_installed_once_for_each_content_and_a_failure_fails_the_deploy() {
    in_both_runtimes(|user, runtime| {
        let mut cluster = Cluster::of(user.another(), runtime, 1, "", "");
        for (name, wanted) in
            [("a", "six==1.15.0\n"), ("b", "six==1.15.0\n"), ("c", "\u{feff}# é\r\nsix==1.14.0")]
        {
            cluster.user.write(&format!("{name}/requirements.txt"), wanted);
            cluster.deploy(name, YAML, PYTHON);
        }
        let versions = |cluster: &Cluster| {
            ["a", "b", "c"].map(|name| cluster.agent(0).output(name, &json!({})))
        };
        assert_eq!(versions(&cluster), ["1.15.0", "1.15.0", "1.14.0"]);
        assert_eq!(installs(&cluster), 2);

        cluster.user.write("a/requirements.txt", "six==0.0.404\n");
        assert_says(
            &cluster.levada("deploy a").fails(1),
            &["the installer of requirements.txt", "six==0.0.404"],
        );
        cluster.agents[0] = None;
        cluster.start_agent(0, "");
        assert_eq!(versions(&cluster), ["1.15.0", "1.15.0", "1.14.0"]);
        assert_eq!(installs(&cluster), 0);
    });
}

#[test]
fn packages_are_shared_by_versions_and_go_with_the_last() {
    let cluster = Cluster::start(1, "", "");
    let entries = || std::fs::read_dir(cluster.user.path("n0/packages")).unwrap().count();
    cluster.user.write("app/requirements.txt", "-r base.txt\n");
    for (note, pin, wanted) in [("a", "1.15.0", 1), ("b", "1.15.0", 1), ("b", "1.14.0", 2)] {
        cluster.user.write("app/note.txt", note);
        cluster.user.write("app/base.txt", format!("six=={pin}"));
        cluster.deploy("app", YAML, PYTHON);
        assert_eq!(
            (cluster.agent(0).output("app", &json!({})), installs(&cluster)),
            (json!(pin), wanted)
        );
        eventually("one install and its claim", || (entries() == 2).then_some(()));
    }
    cluster.levada("delete app").ends_with(0);
    eventually("no packages", || (entries() == 0).then_some(()));
}

#[test]
fn requirements_may_name_other_files_and_uv_is_used_where_there_is_one() {
    let Some(uv) = std::env::var_os("LEVADA_TEST_UV") else {
        return levada_rig::skip("LEVADA_TEST_UV does not name uv");
    };
    let user = User::new();
    let python = "import pathlib, six\ndef f(): return next(pathlib.Path(six.__file__).parent.glob('six-*/INSTALLER')).read_text().strip()";
    user.workflow("job", YAML, python);
    user.write("job/requirements.txt", "-r more/base.txt\n");
    user.write("job/more/base.txt", "six==1.15.0\n");
    std::os::unix::fs::symlink(uv, user.path("uv")).unwrap();
    let path = format!("{}:{}", user.path("").display(), std::env::var("PATH").unwrap());
    assert_eq!(user.levada("run job").env("PATH", path).env("UV_NO_CACHE", "1").json(), "uv");
}

#[test]
fn a_private_image_is_pulled_with_dockers_login() {
    let Some(mut containerd) = levada_rig::Containerd::start() else { return };
    containerd.make_image_private();
    let user = User::with(&containerd);
    user.workflow(
        "job",
        "functions: {f: {handler: main.f}}\nsteps: [{call: f}]",
        "def f(): return 1",
    );
    let run = || {
        let mut run = user.levada("run job --runtime containerd");
        run.env("DOCKER_CONFIG", user.path("docker"));
        run
    };
    assert_says(&run().fails(1), &["cannot pull", "docker login"]);
    let host = containerd.image().split('/').next().unwrap();
    // Base64 of user:sesame.
    user.write(
        "docker/config.json",
        json!({"auths": {host: {"auth": "dXNlcjpzZXNhbWU="}}}).to_string(),
    );
    assert_eq!(run().json(), 1);
}
