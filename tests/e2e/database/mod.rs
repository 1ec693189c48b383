//! Clusters that keep their state and their runs in PostgreSQL.

mod chaos;
mod connecting;
mod controllers;
mod history;
mod homes;
mod outages;

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Api, Cluster, User, eventually};

/// A call, a wait for the signal `go`, a child and another call. Each call notes itself in the
/// file `calls`, and `draw` returns a fresh nonce.
const ORDER: &str = "
defaults: {retry: {attempts: 50, backoff: 1ms, max_backoff: 10ms, errors: [crashed]}, max_instances: 2}
functions: {draw: {handler: main.draw}, read: {handler: main.read}}
steps:
  - {call: draw, with: {run: '${ run.id }', number: '${ input }'}}
  - {id: signal, wait: go}
  - {sleep: 100ms}
  - {id: child, workflow: double, with: {number: '${ input }'}}
  - {call: read, with: {run: '${ run.id }', number: '${ input }', nonce: '${ draw }'}}
output: ${ [signal, child, read] }";

const DOUBLE: &str = "steps: [{sleep: 100ms}, {value: '${ input.number * 2 }'}]";

const PYTHON: &str = "
import os
def note(*words):
    with open('../calls', 'a') as calls: calls.write(' '.join(map(str, words)) + '\\n')
def draw(run, number):
    nonce = os.urandom(8).hex()
    note('draw', number, run, nonce)
    return nonce
def read(run, number, nonce):
    note('read', number, run, nonce)
    return nonce
";

fn deploy_order(cluster: &Cluster) {
    cluster.deploy("double", DOUBLE, "");
    cluster.deploy("order", ORDER, PYTHON);
}

/// Returns the name, run and nonce of each call for that input, in order.
fn calls(user: &User, number: u64) -> Vec<[String; 3]> {
    let text = fs::read_to_string(user.path("calls")).unwrap_or_default();
    let lines = text.lines().map(|line| Vec::from_iter(line.split(' ')));
    let own = lines.filter(|words| words[1] == number.to_string());
    own.map(|words| [0, 2, 3].map(|index| words[index].to_owned())).collect()
}

/// Sends a request with a key, and again for as long as the answer is 503.
fn post_patiently(api: &Api, key: &str, path: &str, body: &Value) -> Value {
    let answer = eventually(path, || {
        Some(api.with_key(key).post(path, body)).filter(|answer| answer.status != 503)
    });
    answer.json(if answer.status == 200 { 200 } else { 202 })
}

/// Starts an `order` whose key is its input, and returns its id.
fn start_order(api: &Api, number: u64) -> String {
    let run = post_patiently(api, &number.to_string(), "/v1/workflows/order/runs", &json!(number));
    run["id"].as_str().unwrap().to_owned()
}

/// Starts an `order` whose home is that agent, and returns its id once it waits for its signal.
fn start_waiting(api: &Api, number: u64) -> String {
    let run = api.post("/v1/workflows/order/runs", &json!(number)).json(202);
    let id = run["id"].as_str().unwrap().to_owned();
    eventually("the wait", || {
        let steps = api.get(&format!("/v1/runs/{id}/steps")).json(200);
        steps.to_string().contains("\"signal\"").then_some(())
    });
    id
}

fn ended(api: &Api, id: &str) -> Value {
    eventually("the run's end", || {
        let answer = api.try_send("GET", &format!("/v1/runs/{id}?wait=5s"), "", b"").ok()?;
        (![202, 503].contains(&answer.status)).then(|| answer.json(200))
    })
}

/// Signals an `order` that waits, and checks that it ends with no call made twice.
#[track_caller]
fn finish_order(user: &User, api: &Api, id: &str, number: u64) {
    post_patiently(api, "go", &format!("/v1/runs/{id}/signals/go"), &json!("sent"));
    let run = ended(api, id);
    let calls = calls(user, number);
    assert_eq!(run["output"], json!(["sent", number * 2, calls[0][2]]), "{run}");
    assert_eq!(Vec::from_iter(calls.iter().map(|[name, ..]| name)), ["draw", "read"]);
}
