//! A run's input, and a new run with the same.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Finish, User, assert_says};
use crate::watching::id_of;

const YAML: &str = "functions: {f: {handler: main.f}}\nsteps: [{call: f, with: {x: '${ input }'}}]";
const PYTHON: &str = "
import hashlib
def f(x):
    if 'fail' in repr(x): raise ValueError(hashlib.sha256(repr(x).encode()).hexdigest())
    return 'done'
";

fn input(api: &Api, run: &Value) -> (u16, Vec<u8>) {
    let answer = api.get(&format!("/v1/runs/{}/input", id_of(run)));
    (answer.status, answer.body)
}

#[test]
fn an_input_is_shown_as_it_was_given_or_says_why_it_is_gone() {
    let user = User::new();
    user.workflow("app", YAML, PYTHON);
    let (_dev, api) = user.dev("app");
    let start = |kind, body: &[u8]| {
        api.send("POST", "/v1/workflows/app/runs?wait=true", kind, body).json(200)
    };
    let text = r#"{"2":1.0,"1":18446744073709551615,"é":"\u001b"}"#.as_bytes();
    assert_eq!(input(&api, &start("application/json", text)), (200, text.to_vec()));
    let raw = start("application/octet-stream", b"\xff\0");
    assert_eq!(input(&api, &raw), (200, b"\xff\0".to_vec()));
    let (status, why) = input(&api, &api.run("app", &json!("x".repeat(200_000))));
    assert_eq!(status, 410);
    assert_says(&String::from_utf8(why).unwrap(), &["was not kept", "128 KiB"]);

    let large = api.run("app", &json!(["fail", "x".repeat(2_000_000)]));
    let path = format!("/v1/runs/{}/input?describe=true&preview=true", id_of(&large));
    let preview = api.get(&path).json(200);
    assert_eq!((&preview["complete"], &preview["value"][0]), (&json!(false), &json!("fail")));
    assert_eq!(api.get(preview["url"].as_str().unwrap()).json(200)["complete"], true);

    (0..120).for_each(|number| user.write(&format!("scans/é {number}.png"), vec![number; 2000]));
    user.levada("invoke app --file scans=scans --input {\"fail\":1}").ends_with(1);
    let run = api.get("/v1/runs").json(200)["runs"][0].clone();
    let (shown, hint) = user.levada("show --input").arg(id_of(&run)).ends_with(0);
    assert_says(&(shown + &hint), &["é 119.png", "--save DIR"]);
    let described = user.levada("show --input --json --save saved").arg(id_of(&run)).json();
    assert_eq!(described["blobs"].as_array().unwrap().len(), 120);
    assert_eq!(fs::read(user.path("saved/input/scans/é 119.png")).unwrap(), [119; 2000]);
    api.get(&format!("/v1/runs/{}/input/blobs/120", id_of(&run))).json(404);
}

fn rerun_once_for_each_key(cluster: &Cluster) {
    cluster.deploy("app", YAML, PYTHON);
    let parent = "steps: [{workflow: app, with: {fail: [{deep: '${ input }'}]}}]";
    cluster.deploy("parent", parent, "");
    let bytes = Vec::from_iter((0..=255).cycle().take(300_000));
    // Whichever node is the coordinator, one of these has its home elsewhere.
    for home in 0..2 {
        let (api, other) = (cluster.agent(home), cluster.agent(1 - home));
        api.send("POST", "/v1/workflows/parent/runs?wait=true", "application/octet-stream", &bytes);
        let child = api.get("/v1/runs?workflow=app").json(200)["runs"][0].clone();
        let child = api.get(&format!("/v1/runs/{}", id_of(&child))).json(200);
        let (path, key) =
            (format!("/v1/runs/{}/rerun?wait=true", id_of(&child)), format!("key {home}"));
        let rerun = |api: &Api| api.post(&path, &json!(null)).json(200);
        let (first, unkeyed) = (rerun(&other.with_key(&key)), rerun(&other));
        assert_eq!(rerun(&api.with_key(&key))["id"], first["id"]);
        assert!(first["id"] != child["id"] && first["id"] != unkeyed["id"] && first["key"] == key);
        for run in [first, unkeyed] {
            assert_eq!(run["error"]["type"], "ValueError");
            assert_eq!(run["error"]["message"], child["error"]["message"]);
        }
        api.with_key(&key).post("/v1/workflows/app/runs", &json!("another input")).json(422);
    }
    assert_eq!(
        cluster.agent(0).get("/v1/runs?workflow=app").json(200)["runs"].as_array().unwrap().len(),
        6
    );
}

#[test]
fn a_rerun_has_exactly_the_same_input_and_runs_once_for_its_key() {
    let cluster = Cluster::start(2, "", "");
    rerun_once_for_each_key(&cluster);
    let run = cluster.agent(0).run("app", &json!("fail"));
    let statuses = |role: &str| {
        let (token, _) = cluster.levada(&format!("token create --role {role}")).ends_with(0);
        let api = Api::new(&cluster.agent(1).url, token.trim());
        let reruns = api.post(&format!("/v1/runs/{}/rerun", id_of(&run)), &json!(null)).status;
        let step = api.get(&format!("/v1/runs/{}/steps/f", id_of(&run))).status;
        [input(&api, &run).0, step, reruns]
    };
    assert_eq!(statuses("read"), [200, 200, 403]);
    assert_eq!(statuses("invoke"), [403, 403, 202]);
    assert_eq!(statuses("deploy --workflow other-*"), [403; 3]);
}

#[test]
fn a_rerun_runs_once_for_its_key_with_a_database() {
    if let Some((_postgres, cluster)) = Cluster::with_database(2, "") {
        rerun_once_for_each_key(&cluster);
    }
}

#[test]
fn a_rerun_of_a_scheduled_run_is_for_the_same_time() {
    let cluster = Cluster::start(2, "", "");
    let yaml = "schedules: [{cron: '* * * * * *'}]\nsteps: [{value: '${ run.scheduled_at }'}]";
    cluster.deploy("app", yaml, "");
    let api = cluster.agent(0);
    let succeeded = || api.get("/v1/runs?status=succeeded").json(200)["runs"].get(0).cloned();
    let id = id_of(&crate::harness::eventually("a firing", succeeded)).to_owned();
    let first = api.get(&format!("/v1/runs/{id}")).json(200)["output"].take();
    assert!(first.is_string());
    assert_eq!(cluster.levada(&format!("rerun {id}")).json(), first);
}
