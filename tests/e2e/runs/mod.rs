//! What becomes of runs: listed, cancelled, repeated, refused, and recovered.

mod behind;
mod bulk;
mod chaos;
mod commands;
mod disk;
mod handlers;
mod history;
mod keys;
mod overload;
mod recovery;
mod redrives;
mod schedules;
mod stalls;
mod triggers;
mod waiting;

use serde_json::Value;

use crate::harness::{Api, User, eventually};

/// `step` notes each call in the file `calls`. It then waits while there is a file `hold-NAME`, and
/// fails if there is a file `fail-NAME`.
const PYTHON: &str = r#"
import levada, os, time

def step(name, data=None):
    context = levada.context()
    with open("../calls", "a") as calls:
        print(name, context.node, context.call_id, file=calls)
    while os.path.exists(f"../hold-{name}"):
        time.sleep(0.01)
    if os.path.exists(f"../fail-{name}"):
        raise ValueError(name)
    return data
"#;

/// Passes its input through `a`, `b` and `c`.
fn chain(settings: &str) -> String {
    format!(
        "{settings}
functions: {{a: {{handler: main.step}}, b: {{handler: main.step}}, c: {{handler: main.step}}}}
steps:
  - {{call: a, with: {{name: a, data: '${{ input }}'}}}}
  - {{call: b, with: {{name: b, data: '${{ a }}'}}}}
  - {{call: c, with: {{name: c, data: '${{ b }}'}}}}"
    )
}

struct Call {
    name: String,
    node: String,
    id: String,
}

fn calls(user: &User) -> Vec<Call> {
    let text = std::fs::read_to_string(user.path("calls")).unwrap_or_default();
    let call = |line: &str| {
        let [name, node, id] =
            <[&str; 3]>::try_from(Vec::from_iter(line.split(' '))).ok()?.map(str::to_owned);
        Some(Call { name, node, id })
    };
    text.lines().filter_map(call).collect()
}

/// Such as `abb`.
fn names_called(user: &User) -> String {
    calls(user).into_iter().map(|call| call.name).collect()
}

#[track_caller]
fn wait_for_calls(user: &User, names: &str) {
    eventually(names, || (names_called(user) == names).then_some(()));
}

fn remove(user: &User, file: &str) {
    std::fs::remove_file(user.path(file)).unwrap();
}

#[track_caller]
fn start(api: &Api, workflow: &str, input: &Value) -> String {
    api.post(&format!("/v1/workflows/{workflow}/runs"), input).json(202)["id"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[track_caller]
fn ended(api: &Api, run: &str) -> Value {
    api.get(&format!("/v1/runs/{run}?wait=true")).json(200)
}
