//! `calls_per_instance`.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::one_call;
use crate::harness::{Api, Finish, User, assert_says, eventually, in_both_runtimes};

/// Each call waits until all have begun. Then, of each 30, one raises and two hang.
const PYTHON: &str = r#"
import asyncio, levada, logging, os, tempfile, time

begun = []

async def f(n, count):
    print(f"printed by {n}")
    with open(os.path.join(tempfile.gettempdir(), "own"), "w") as file:
        file.write(str(n))
    begun.append(n)
    while len(begun) < count:
        await asyncio.sleep(0.2)
    logging.getLogger().info(f"logged by {n}")
    if n % 30 == 0:
        raise ValueError(f"raised by {n}")
    try:
        while n % 30 < 3:
            await asyncio.sleep(0.2)
    finally:
        print(f"ended by {n}")
    with open(os.path.join(tempfile.gettempdir(), "own")) as file:
        return [int(file.read()), levada.context().run_id, levada.context().attempt, os.getpid()]
"#;

fn with_threads(python: &str) -> String {
    python.replace("async def", "def").replace("await asyncio.sleep", "time.sleep")
}

fn logs(api: &Api, run: &str) -> Vec<String> {
    let mut logs = api.get(&format!("/v1/runs/{run}/logs")).json(200);
    let lines = logs["lines"].as_array_mut().unwrap().iter();
    lines.map(|line| line["text"].as_str().unwrap().to_owned()).collect()
}

fn each_call_has_its_own(user: &User, runtime: &str, python: &str, count: usize) {
    let settings =
        "calls_per_instance: 1000, max_instances: 1, memory: 1Gi, timeout: 30s, grace: 4s";
    user.workflow("app", &one_call(settings), python);
    let (_dev, api) = user.dev(&format!("app --runtime {runtime}"));
    let start = |n| api.post("/v1/workflows/app/runs", &json!({"n": n, "count": count})).json(202);
    let start = &|&n: &usize| start(n)["id"].as_str().unwrap().to_owned();
    // All must have begun before the first times out, so the starts share their disk syncs.
    let numbers = Vec::from_iter(0..count);
    let runs: Vec<String> = std::thread::scope(|scope| {
        let spawn = |part| scope.spawn(move || Vec::from_iter(<[usize]>::iter(part).map(start)));
        let clients = Vec::from_iter(numbers.chunks(count.div_ceil(8)).map(spawn));
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });
    for run in runs.iter().skip(1).step_by(30) {
        eventually("its second line", || (logs(&api, run).len() == 2).then_some(()));
        api.post(&format!("/v1/runs/{run}/cancel"), &Value::Null);
    }
    let mut pids = BTreeSet::new();
    for (n, id) in runs.iter().enumerate() {
        let run = api.get(&format!("/v1/runs/{id}?wait=true")).json(200);
        let (error, output) = (&run["error"], &run["output"]);
        match n % 30 {
            0 => assert_eq!(error["message"], format!("raised by {n}"), "{run}"),
            1 => assert_eq!(run["status"], "cancelled", "{run}"),
            2 => {
                assert_eq!(error["kind"], "timeout", "{run}");
                assert_says(error["trace"].as_str().unwrap(), &["main.py", "sleep(0.2)"]);
            }
            _ => {
                assert_eq!(json!(output.as_array().expect(id)[..3]), json!([n, id, 1]));
                pids.insert(output[3].to_string());
            }
        }
        let wanted = ["printed", "logged", "ended"].map(|what| format!("{what} by {n}"));
        let wanted = &wanted[..if n % 30 == 0 { 2 } else { 3 }];
        let found = eventually("its lines", || {
            Some(logs(&api, id)).filter(|lines| lines.len() >= wanted.len())
        });
        assert_eq!(found, wanted);
    }
    assert_eq!((pids.len(), api.total("cold_starts_total", &[])), (1, 1.0));
}

#[test]
fn a_thousand_tasks_in_one_instance_keep_their_results_errors_and_logs_apart() {
    in_both_runtimes(|user, runtime| each_call_has_its_own(user, runtime, PYTHON, 1000));
}

#[test]
fn a_thousand_threads_in_one_instance_keep_their_results_errors_and_logs_apart() {
    each_call_has_its_own(&User::new(), "process", &with_threads(PYTHON), 1000);
}

#[test]
fn a_call_that_cannot_be_interrupted_costs_the_others_no_attempt() {
    let yaml = "functions: {f: {handler: main.f, calls_per_instance: 8, grace: 100ms}}
steps:
  - id: all
    foreach: [1000, 3, 3, 3]
    as: seconds
    tolerate: 1
    steps: [{call: f, with: {seconds: '${ seconds }'}, timeout: 5s}]
  - {id: later, call: f, with: {seconds: 0}}
output: ${ [all.results, all.failures.map(it, it.error.kind), later] }";
    let python = "import levada, time
def f(seconds):
    time.sleep(seconds)
    return levada.context().attempt";
    let user = User::new();
    user.workflow("app", yaml, python);
    assert_eq!(user.levada("run app").json(), json!([[1, 1, 1], ["timeout"], 1]));
    assert!(user.left_nothing());
}

#[test]
fn plan_suggests_it_for_a_function_that_waits_and_not_for_one_that_computes() {
    let yaml = "functions: {waits: {handler: main.waits}, computes: {handler: main.computes}}
steps: [{parallel: [{call: waits}, {call: computes}]}]";
    let python = "import time
def waits(): time.sleep(0.4)
def computes():
    end = time.monotonic() + 0.4
    while time.monotonic() < end: pass";
    let user = User::new();
    user.workflow("app", yaml, python);
    let (_dev, api) = user.dev("app");
    (0..5).for_each(|_| _ = api.output("app", &json!({})));
    let plan = eventually("the suggestion", || {
        Some(user.levada("plan app").ends_with(0).0).filter(|plan| plan.contains("mostly waits"))
    });
    assert!(plan.contains("`waits` mostly") && !plan.contains("`computes` mostly"), "{plan}");
}

#[test]
fn a_task_that_blocks_the_loop_or_takes_a_buffer_on_a_thread_costs_the_others_nothing() {
    let yaml = "functions: {f: {handler: main.f, calls_per_instance: 8, timeout: 4s, grace: 4s}}
steps:
  - id: all
    foreach: [false, false, true]
    as: blocks
    tolerate: 1
    steps: [{call: f, with: {blocks: '${ blocks }'}}]
output: ${ [all.results.map(it, size(it)), all.failures.map(it, it.index)] }";
    let python = "import asyncio, levada, time
async def f(blocks):
    if blocks: time.sleep(1000)
    for _ in range(25): await asyncio.sleep(0.1)
    await asyncio.get_running_loop().run_in_executor(None, levada.context)
    return await asyncio.to_thread(levada.buffer, 1 << 20)";
    let user = User::new();
    user.workflow("app", yaml, python);
    assert_eq!(user.levada("run app").json(), json!([[1 << 20, 1 << 20], [2]]));
}
