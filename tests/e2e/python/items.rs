//! `batch` and `tolerate`.

use serde_json::{Value, json};

use crate::harness::{Finish, User, assert_says};

const YAML: &str = "durability: step
functions: {f: {handler: main.f}}
steps:
  - foreach: ${ lists.range(input) }
    as: numbers
    batch: 3
    tolerate: 50%
    concurrency: 1
    steps: [{call: f, with: {numbers: '${ numbers }'}}]";

const PYTHON: &str = "
import os
def f(numbers):
    with open('../calls', 'a') as file: print(numbers[0], end=' ', file=file)
    if numbers[0] in (3, 6) and not os.path.exists('../mended'): raise KeyError(numbers[0])
    return numbers";

#[test]
fn batches_that_fail_are_listed_until_there_are_too_many_and_a_redrive_tries_them_again() {
    let user = User::new();
    user.workflow("app", YAML, PYTHON);
    let (_dev, api) = user.dev("app --nodes 2");
    assert_eq!(api.output("app", &json!(0)), json!({"results": [], "failures": []}));
    let output = api.output("app", &json!(10));
    assert_eq!(output["results"], json!([[0, 1, 2], [9]]));
    let brief = |failure: &Value| json!([failure["index"], failure["error"]["type"]]);
    let failures = Vec::from_iter(output["failures"].as_array().unwrap().iter().map(brief));
    assert_eq!(json!(failures), json!([[1, "KeyError"], [2, "KeyError"]]));

    user.write("calls", "");
    let run = api.run("app", &json!(9));
    assert_says(run["error"]["message"].as_str().unwrap(), &["6", "`tolerate` allows 1"]);
    user.write("mended", "");
    let output = user.levada(&format!("redrive {}", run["id"].as_str().unwrap())).json();
    assert_eq!(output, json!({"results": [[0, 1, 2], [3, 4, 5], [6, 7, 8]], "failures": []}));
    assert_eq!(std::fs::read_to_string(user.path("calls")).unwrap(), "0 3 6 3 6 ");
}
