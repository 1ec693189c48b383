//! An instance that is forked from a template is like any other.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::{Api, User, assert_says, eventually};

const YAML: &str = "
functions: {act: {handler: main.act, memory: 64Mi, max_instances: 1, env: {COLOUR: bleu pâle}}}
steps: [{call: act, with: {how: '${ input }'}}]";

const PYTHON: &str = "
import os, signal, sys
def act(how):
    if how == 'exit': print('last words'); os._exit(7)
    if how == 'signal': os.kill(os.getpid(), signal.SIGTERM)
    if how == 'grow': return len(b'x' * (200 << 20))
    files = sorted(os.listdir('/proc/self/fd'))
    same = [os.getcwd(), os.environ['COLOUR'], sorted(os.environ), sys.stdin.read(), len(files)]
    same += [os.getpgrp() == os.getpid(), sys.path, os.listdir(os.environ['TMPDIR'])]
    return {'same': same, 'tmp': os.environ['TMPDIR'], 'parent': os.getppid()}
";

/// Ends instances until one is a fork, and gives what that says of itself.
fn fork(user: &User, api: &Api) -> Value {
    eventually("a fork", || {
        let seen = api.output("app", &json!("look"));
        let is_fork = user.pids_of("template.py").iter().any(|pid| seen["parent"] == *pid);
        (!is_fork).then(|| api.error("app", &json!("exit")));
        is_fork.then_some(seen)
    })
}

fn child_count(parent: &Value) -> usize {
    let children = std::fs::read_to_string(format!("/proc/{parent}/task/{parent}/children"));
    children.unwrap().split_whitespace().count()
}

#[test]
fn a_fork_sees_what_a_fresh_process_does_and_its_end_is_explained() {
    let mut users = vec![User::new()];
    users.extend(rustix::process::geteuid().is_root().then(User::not_root));
    for (user, has_cgroups) in users.iter().zip([levada_runtime::process_cgroups().is_ok(), false])
    {
        user.workflow("app", YAML, PYTHON);
        let (_dev, api) = user.dev("app");
        let (fresh, forked) = (api.output("app", &json!("look")), fork(user, &api));
        assert_eq!(fresh["same"], forked["same"]);
        assert_ne!(fresh["tmp"], forked["tmp"]);

        assert_says(&api.error("app", &json!("exit")).to_string(), &["status 7", "last words"]);
        assert_says(&api.error("app", &json!("signal")).to_string(), &["SIGTERM"]);
        if has_cgroups {
            assert_eq!(api.error("app", &json!("grow"))["kind"], "out_of_memory");
        }
        eventually("no zombies", || (child_count(&forked["parent"]) == 0).then_some(()));
    }
}

#[test]
fn a_template_that_dies_or_hangs_fails_no_call() {
    let user = User::new();
    user.workflow("app", YAML, PYTHON);
    let (_dev, api) = user.dev("app");
    for signal in [Signal::KILL, Signal::STOP] {
        let forked = fork(&user, &api);
        let template = Pid::from_raw(forked["parent"].as_i64().unwrap() as i32).unwrap();
        kill_process(template, signal).unwrap();
        assert_eq!(api.output("app", &json!("look"))["tmp"], forked["tmp"]);
        assert_eq!(api.error("app", &json!("exit"))["kind"], "crashed");
        assert_ne!(fork(&user, &api)["parent"], forked["parent"]);
    }
}

#[test]
fn a_version_that_comes_straight_back_runs_in_its_new_folder() {
    let user = User::new();
    user.workflow("app", YAML, PYTHON);
    let (_dev, api) = user.dev("app");
    let folder = fork(&user, &api)["same"][0].take();
    let folder = std::path::Path::new(folder.as_str().unwrap());
    // As the agent does, but with no pause in which the template could notice.
    std::fs::rename(folder, user.path("gone")).unwrap();
    std::fs::create_dir(folder).unwrap();
    std::fs::rename(user.path("gone/main.py"), folder.join("main.py")).unwrap();
    api.error("app", &json!("exit"));
    assert_eq!(fork(&user, &api)["same"][0].as_str(), folder.to_str());
}

#[test]
fn every_instance_runs_a_sitecustomize_for_itself() {
    let user = User::new();
    user.write("hooks/sitecustomize.py", "import os\nos.started_in = os.getpid()");
    let yaml = YAML.replace("COLOUR: bleu pâle", &format!("PYTHONPATH: {:?}", user.path("hooks")));
    let python =
        "import os\ndef act(how): return os._exit(1) if how else os.started_in == os.getpid()";
    user.workflow("app", &yaml, python);
    let (_dev, api) = user.dev("app");
    eventually("the template's end", || user.pids_of("template.py").is_empty().then_some(()));
    api.error("app", &json!(true));
    assert_eq!(api.output("app", &json!(false)), true);
}
