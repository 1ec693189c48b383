use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Finish, User, assert_says, eventually};

const ONE_STEP: &str = "functions: {f: {handler: main.f}}\nsteps: [{call: f}]";

#[test]
fn what_init_makes_is_valid_and_runs() {
    let user = User::new();
    for folder in ["My Café", "2024", "日本"] {
        user.levada("init").arg(folder).ends_with(0);
        user.levada("validate").arg(folder).ends_with(0);
    }
    assert_eq!(user.levada("run 2024").json(), "Hello, world!");
    user.write("2024/main.py", "mine");
    assert_says(&user.levada("init 2024").fails(1), &["already there"]);
    assert_eq!(std::fs::read_to_string(user.path("2024/main.py")).unwrap(), "mine");
}

#[test]
fn bad_usage_and_invalid_workflows_exit_with_2() {
    let user = User::new();
    user.workflow("good", ONE_STEP, "def f(): pass");
    user.workflow("bad", &ONE_STEP.replace("steps", "stepz"), "def f(): pass");
    for (command, said) in [
        ("validate bad", "bad/levada.yaml:3:1"),
        ("run bad", "did you mean `steps`?"),
        ("dev bad", "did you mean `steps`?"),
        ("run missing", "levada init"),
        ("run good --input {a}", "line 1 column 2"),
        ("run good --input @missing.json", "cannot read missing.json"),
        ("run good --file x=missing", "cannot read missing"),
        ("run good --file x=good --input [1]", "must be a map"),
        ("run good --file x=good --file x=good", "given twice"),
        ("run good --nodes 0", "--nodes"),
        ("dev good --listen 0.0.0.0:0", "loopback"),
        ("invoke good --url localhost:7400", "not a URL"),
    ] {
        assert_says(&user.levada(command).fails(2), &[said]);
    }
    assert!(user.left_nothing());
}

#[test]
fn a_missing_python_or_containerd_is_named() {
    let user = User::new();
    user.workflow("good", ONE_STEP, "def f(): pass");
    assert_says(&user.levada("run good").env("PATH", user.path("")).fails(1), &["`python3`"]);
    let mut run = user.levada("run good --runtime containerd");
    run.env("CONTAINERD_ADDRESS", user.path("none.sock"));
    assert_says(&run.fails(1), &["cannot connect to containerd", "none.sock"]);
    assert!(user.left_nothing());
}

#[test]
fn invoke_finds_dev_by_what_it_saved() {
    let user = User::new();
    user.workflow("one", ONE_STEP, "def f(): return 1");
    let (mut dev, api) = user.dev("one");
    assert_eq!(user.levada("invoke one").json(), 1);
    let (id, _) = user.levada("invoke one --detach").ends_with(0);
    assert_eq!(api.get(&format!("/v1/runs/{}?wait=true", id.trim())).json(200)["output"], 1);
    assert_says(&user.levada("invoke two").fails(1), &["no workflow `two`"]);
    assert_says(&user.levada("invoke one").env("LEVADA_TOKEN", "wrong").fails(1), &["token"]);
    let taken = format!("dev --listen {}", api.url.trim_start_matches("http://"));
    assert_says(&user.levada(&taken).fails(1), &["cannot listen"]);
    assert_eq!(user.levada("invoke one").json(), 1);

    dev.signal(Signal::INT);
    assert!(dev.wait().success() && user.left_nothing());
    assert!(
        !std::fs::read_to_string(user.path("config/levada/logins.json"))
            .unwrap()
            .contains(&api.url)
    );
    assert_says(
        &user.levada("invoke one --url").arg(&api.url).env("LEVADA_TOKEN", "any").fails(1),
        &["no answer from", &api.url],
    );
}

#[test]
fn dev_deploys_changes_and_lets_old_runs_end_on_their_version() {
    let user = User::new();
    let holds = "
import os, time
def f():
    print('began')
    while not os.path.exists('../go'): time.sleep(0.01)
    return 'old'
";
    user.workflow("one", ONE_STEP, holds);
    let (mut dev, api) = user.dev("one --nodes 2");
    let old = api.post("/v1/workflows/one/runs", &json!({})).json(202);
    dev.wait_for("[f] began");
    user.write("one/main.py", "def f(): return 'new'");
    dev.wait_for("Deployed one");
    assert_eq!(api.output("one", &json!({})), "new");

    user.write("go", "");
    let old = api.get(&format!("/v1/runs/{}?wait=true", old["id"].as_str().unwrap())).json(200);
    assert_eq!(old["output"], "old");
    eventually("the old instance's end", || (api.total("instances", &[]) == 1.0).then_some(()));

    for (file, broken) in [("one/main.py", "def f(:"), ("one/levada.yaml", "name: one\nstepz: []")]
    {
        user.write(file, broken);
        dev.wait_for("serves on");
        assert_eq!(api.output("one", &json!({})), "new");
    }
}

#[test]
fn dev_follows_links_and_new_names_and_not_its_own_files() {
    let user = User::new();
    user.workflow("one", ONE_STEP, "def f(): return 1");
    let (mut dev, api) = user.dev("one --data-dir one/data");
    let mut expect = |name: &str, output: i32| {
        dev.wait_for(&format!("Deployed {name}"));
        assert_eq!(api.output(name, &json!({})), output);
    };
    user.write("shared.py", "def f(): return 2");
    std::os::unix::fs::symlink("../shared.py", user.path("link")).unwrap();
    std::fs::rename(user.path("link"), user.path("one/main.py")).unwrap();
    expect("one", 2);
    user.write("shared.py", "def f(): return 3");
    expect("one", 3);
    user.write("one/levada.yaml", format!("name: two\n{ONE_STEP}"));
    expect("two", 3);
    eventually("the old name's end", || {
        (api.get("/v1/workflows/one/plan").status == 404).then_some(())
    });
    assert_eq!(dev.log().matches("Deployed").count(), 4);
}

#[test]
fn dev_keeps_its_workflows_and_token_in_a_data_folder() {
    let user = User::new();
    user.workflow("one", ONE_STEP, "def f(): return 1");
    for arguments in ["one --nodes 3", "--nodes 1"] {
        let mut dev = user.spawn(
            &mut user.levada(&format!("dev --listen 127.0.0.1:0 --data-dir data {arguments}")),
        );
        dev.wait_for("Ready at");
        assert_eq!(user.levada("invoke one").json(), 1);
        assert_says(
            &user.levada("dev --listen 127.0.0.1:0 --data-dir data").fails(1),
            &["another levada"],
        );
        dev.signal(Signal::INT);
        assert!(dev.wait().success());
    }
}

#[test]
fn a_long_run_shows_its_progress_on_a_terminal_only() {
    let user = User::new();
    user.workflow("slow", ONE_STEP, "import time\ndef f():\n    time.sleep(2)\n    return 1");
    assert_eq!(user.levada("run slow").ends_with(0), ("1\n".into(), "".into()));

    let holds =
        "import os, time\ndef f():\n    while not os.path.exists('../go'): time.sleep(0.01)";
    user.workflow("slow", ONE_STEP, holds);
    let mut terminal = user.command("python3");
    terminal.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])", env!("CARGO_BIN_EXE_levada")]);
    let mut run = user.spawn(terminal.args(["run", "slow"]).env("TERM", "xterm"));
    eventually("progress", || run.log().contains("calls: 0 done, 1 under way").then_some(()));
    user.write("go", "");
    run.wait_for("null");
}
