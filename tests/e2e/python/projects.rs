//! Projects with a `pyproject.toml`, and one folder deployed in several ways.

use serde_json::json;

use super::one_call;
use crate::harness::{Cluster, Finish, User, assert_says};

fn project(requirement: &str) -> String {
    format!("[project]\nname = 'shop'\nversion = '1'\ndependencies = ['{requirement}']")
}

#[test]
fn a_project_gets_its_locked_dependencies_once() {
    let Some(uv) = std::env::var_os("LEVADA_TEST_UV") else {
        return levada_rig::skip("LEVADA_TEST_UV names no uv");
    };
    let user = User::new();
    user.workflow("app", &one_call("").replace("main.f", "shop.tasks.f"), "");
    user.write("app/src/shop/__init__.py", "PRICE = 1");
    let python = "import os, six\nfrom . import PRICE
def f(): return [PRICE, six.__version__, os.stat(six.__file__).st_ctime_ns]";
    user.write("app/src/shop/tasks.py", python);
    user.write("app/pyproject.toml", project("six==1.15.0"));
    assert_eq!(user.levada("run app").json()[1], "1.15.0");

    user.command(uv).args(["lock", "--project", "app"]).ends_with(0);
    user.write("app/pyproject.toml", project("six"));
    let first = user.levada("run app").json();
    assert_eq!([&first[0], &first[1]], [&json!(1), &json!("1.15.0")]);
    user.write("app/src/shop/__init__.py", "PRICE = 2");
    assert_eq!(user.levada("run app").json(), json!([2, "1.15.0", first[2]]));
}

#[test]
fn one_folder_is_deployed_under_two_names_with_their_own_variables() {
    let cluster = Cluster::start(1, "", "");
    let python = "import os\ndef f(): return os.environ['STAGE']";
    cluster.deploy("app", &one_call("env: {STAGE: production}"), python);
    for stage in ["a=1", "b"] {
        cluster.levada(&format!("deploy app --name staging --env STAGE={stage}")).ends_with(0);
        assert_eq!(cluster.levada("invoke staging").json(), stage);
    }
    assert_eq!(cluster.levada("invoke app").json(), "production");
    assert_says(&cluster.levada("deploy app --name ../x").fails(2), &["../x"]);
}

#[test]
fn validate_warns_of_what_is_probably_not_meant() {
    let yaml = "functions: {f: {handler: main.f, env: {HOST: '${ input.host }'}}}
steps: [{try: [{call: f}], catch: [{value: '${ error.mesage }'}]}]";
    let user = User::new();
    user.workflow("app", yaml, "def f(): ...");
    let (_, warnings) = user.levada("validate app").ends_with(0);
    assert_says(&warnings, &["take no expressions", "`error` has no `mesage`", "`message`"]);
}
