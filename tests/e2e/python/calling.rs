//! Runs and calls that start from Python, from pytest, or in the foreground.

use std::path::Path;

use serde_json::json;

use super::{has_libraries, one_call};
use crate::harness::{Cluster, Finish, User, assert_says, documented, repository};

#[test]
fn the_fixture_and_the_clients_run_workflows() {
    if !has_libraries() {
        return;
    }
    let user = User::new();
    user.workflow("echo", &one_call("memory: 1Gi"), "def f(x): return 1 / x if x == 0 else x");
    user.workflow("ask", "steps: [{wait: answer}]", "");
    user.copy_in(&repository().join("examples"), "examples");
    user.write("test_clients.py", include_str!("clients.py"));
    user.write(
        "test_documented.py",
        documented("python-client.md", "Testing a workflow", "python"),
    );
    let binaries = Path::new(env!("CARGO_BIN_EXE_levada")).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    let mut pytest = user.command("python3");
    pytest.args(
        "-B -m pytest -q -p levada.pytest_plugin test_clients.py test_documented.py".split(' '),
    );
    pytest.env("PATH", path).env("PYTHONPATH", repository().join("sdk/python"));
    let report = String::from_utf8(pytest.output().unwrap().stdout).unwrap();
    assert!(report.contains("4 passed") && !report.contains("failed"), "{report}");
    assert!(user.pids_of("levada dev").is_empty());
}

#[test]
fn a_client_finds_the_saved_login_which_dev_gives_back() {
    let cluster = Cluster::start(1, "", "");
    cluster.deploy("app", "steps: [{value: '${ input.n + 1 }'}]", "");
    let (token, _) = cluster.levada("token create --role invoke").ends_with(0);
    let (user, url) = (&cluster.user, cluster.api().url);
    user.levada(&format!("login {url}")).env("LEVADA_TOKEN", token.trim()).ends_with(0);
    let (mut dev, _) = user.dev("");
    dev.signal(rustix::process::Signal::INT);
    dev.wait();
    let mut python = user.command("python3");
    python.args(["-Bc", "import levada; print(levada.Client().run('app', {'n': 1}))"]);
    assert_eq!(python.env("PYTHONPATH", repository().join("sdk/python")).json(), 2);
}

#[test]
fn call_runs_one_function_with_the_terminal() {
    let python = "
import datetime, pathlib
def f(day: datetime.date, text: pathlib.Path):
    answer = day.replace(year=int(text.read_text()))
    breakpoint()
    return answer";
    let user = User::new();
    user.workflow("app", &one_call(""), python);
    user.write("year", "2030");
    user.write("typed", "p answer.year + 1\ncontinue\n");
    let mut call = user.levada(r#"call app f --input {"day":"2020-01-02"} --file text=year"#);
    let (said, _) = call.stdin(std::fs::File::open(user.path("typed")).unwrap()).ends_with(0);
    assert_says(&said, &["2031", "\"2030-01-02\""]);
    assert_says(&user.levada("call app g").fails(2), &["no function `g`"]);
}

#[test]
fn run_deploys_the_children_that_it_is_given() {
    let user = User::new();
    user.workflow("parent", "steps: [{workflow: child, with: {n: 1}}]", "");
    user.workflow("child", "steps: [{value: '${ input.n + 1 }'}]", "");
    assert_eq!(user.levada("run parent --with child").json(), json!(2));
}

#[test]
fn call_takes_a_variable_over_the_functions_own() {
    let user = User::new();
    let yaml = "functions: {f: {handler: main.f, env: {A: file, B: file}}}\nsteps: [{call: f}]";
    user.workflow("app", yaml, "import os\ndef f(): return [os.environ[name] for name in 'AB']");
    assert_eq!(user.levada("call app f --env B=flag").json(), json!(["file", "flag"]));
}
