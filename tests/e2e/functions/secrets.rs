use serde_json::json;

use crate::harness::{Cluster, Finish, User, assert_says, in_both_runtimes};

const YAML: &str = "functions:
  f: {handler: main.f, secrets: [KEY]}
  g: {command: [sh, -c, 'echo \"$KEY\" >&2; echo ${#KEY}'], secrets: KEY}
steps: [{call: f, with: '${ input }'}]
output: ${ f }";

const PYTHON: &str = r#"
import os
KEY = os.environ["KEY"]

def f(fail=False):
    print("using", KEY)
    if fail:
        raise ValueError(f"bad key {KEY}")
    return [KEY[::-1], "OTHER" in os.environ]
"#;

fn set(cluster: &Cluster, name: &str, text: &str) {
    cluster.user.write("value", text);
    let value = std::fs::File::open(cluster.user.path("value")).unwrap();
    cluster.levada("secret set").arg(name).stdin(value).ends_with(0);
    std::fs::remove_file(cluster.user.path("value")).unwrap();
}

#[test]
fn a_secret_reaches_only_its_functions_and_is_in_no_file_log_or_record() {
    in_both_runtimes(|user, runtime| {
        let mut cluster = Cluster::of(user.another(), runtime, 2, "", "");
        cluster.user.workflow("job", YAML, PYTHON);
        assert_says(&cluster.levada("deploy job").fails(1), &["the secret KEY is not set"]);
        set(&cluster, "KEY", "first-sécret\r\n");
        set(&cluster, "OTHER", "other-secret");
        cluster.deploy("job", YAML, PYTHON);
        assert_eq!(cluster.agent(0).output("job", &json!({})), json!(["tercés-tsrif", false]));
        assert_eq!(cluster.agent(1).error("job", &json!({"fail": true}))["message"], "bad key ***");
        assert_eq!(cluster.levada("secret list --json").json()["secrets"][1]["name"], "OTHER");

        set(&cluster, "KEY", "second-secret");
        assert_eq!(cluster.agent(0).output("job", &json!({}))[0], "terces-dnoces");
        let at_work = cluster.agents_at_work("job").remove(0);
        let holders =
            ["n0", "n1"].map(|node| cluster.user.path(node).join("secrets.json").exists());
        assert_eq!(holders, ["n0", "n1"].map(|node| node == at_work));
        let number: usize = at_work[1..].parse().unwrap();
        assert_says(
            &cluster.agents[number].as_ref().unwrap().log(),
            &["using *** workflow=\"job\""],
        );
        let files = walkdir::WalkDir::new(cluster.user.path("")).into_iter().flatten();
        for file in files.filter(|entry| entry.file_type().is_file()) {
            let text = String::from_utf8_lossy(&std::fs::read(file.path()).unwrap_or_default())
                .into_owned();
            assert!(
                ["first-sécret", "second-secret", "other-secret"]
                    .iter()
                    .all(|secret| !text.contains(secret)),
                "{file:?}"
            );
        }

        cluster.controller = None;
        cluster.agents[number] = None;
        cluster.start_agent(number, "");
        assert_eq!(cluster.agent(number).output("job", &json!({}))[0], "terces-dnoces");
        cluster.start_controller();
        cluster.deploy("shell", &YAML.replace("call: f", "id: f, call: g"), PYTHON);
        assert_eq!(cluster.agent(0).output("shell", &json!({})), 13);
        cluster.levada("secret delete KEY --force").ends_with(0);
        assert_says(
            cluster.agent(0).error("job", &json!({}))["message"].as_str().unwrap(),
            &["KEY is not set"],
        );
    });
}

#[test]
fn run_takes_secrets_from_its_environment() {
    let user = User::new();
    user.workflow("job", YAML, PYTHON);
    let (output, said) = user.levada("run job").env("KEY", "hunter2").ends_with(0);
    assert_eq!((output.trim(), said.trim()), (r#"["2retnuh",false]"#, "[f] using ***"));
}

#[test]
fn no_part_of_a_secret_shows_where_an_error_is_cut_or_once_it_is_parsed() {
    let user = User::new();
    let python = r#"
import json, os

def f(before):
    print("parsed:", json.loads(os.environ["KEY"]))
    raise RuntimeError("." * before + os.environ["KEY"] * 2000)
"#;
    user.workflow("job", YAML, python);
    for before in [0, 9, 18] {
        let mut run = user.levada("run job --input");
        run.arg(json!({"before": before}).to_string()).env("KEY", r#"{"key":"ZZZZZZZZZZZZZZZZ"}"#);
        let said = run.fails(1);
        assert_says(&said, &["parsed: {'key': '***'}", "characters cut"]);
        assert!(!said.contains("ZZ"), "{said}");
    }
}

#[test]
fn a_function_does_not_inherit_its_agents_credentials() {
    let mut cluster = Cluster::start(1, "", "");
    cluster.agents[0] = None;
    let mut agent = cluster.agent_command(0, "--remote-store s3://bucket");
    agent.envs([
        ("AWS_ENDPOINT", "http://127.0.0.1:1"),
        ("AWS_ALLOW_HTTP", "true"),
        ("AWS_ACCESS_KEY_ID", "hidden"),
        ("AWS_SECRET_ACCESS_KEY", "hidden"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "key=hidden"),
        ("FOR_FUNCTIONS", "inherited"),
    ]);
    cluster.agents[0] = Some(cluster.user.spawn(&mut agent));
    cluster.agents[0].as_mut().unwrap().wait_for("is at http");
    cluster.wait_for_status(0, "up");
    let yaml = "functions:
  f: {handler: main.f, env: {AWS_REGION: its-own}}
  g: {command: [sh, -c, 'echo \"\\\"$AWS_SECRET_ACCESS_KEY $FOR_FUNCTIONS\\\"\"']}
steps: [{call: f}, {call: g}]
output: ${ [f, g] }";
    cluster.deploy("job", yaml, "import os\ndef f(): return list(os.environ.values())");
    let seen = cluster.agent(0).output("job", &json!({}));
    assert_says(&seen[0].to_string(), &["its-own", "inherited"]);
    assert!(seen[1] == " inherited" && !seen.to_string().contains("hidden"), "{seen}");
}
