//! What lasts from one call to the next, and what does not.

use serde_json::json;

use super::{has_libraries, one_call};
use crate::harness::{Finish, User, assert_says, in_both_runtimes};

const TWICE: &str = "functions: {f: {handler: main.f, max_instances: 1, memory: 1Gi}}
steps: [{id: first, call: f}, {id: second, call: f}]
output: ['${ first }', '${ second }']";

#[test]
fn a_calls_tasks_end_with_it_and_those_that_a_module_keeps_go_on() {
    let python = "
import asyncio
done, kept = [], []
async def note(what):
    await asyncio.sleep(0.1)
    done.append(what)
async def f():
    if kept:
        await asyncio.sleep(0.3)
        return done
    asyncio.create_task(note('left'))
    kept.append(asyncio.create_task(note('kept')))";
    let user = User::new();
    user.workflow("app", TWICE, python);
    assert_eq!(user.levada("run app").json(), json!([null, ["kept"]]));
}

#[test]
fn what_c_and_logging_print_goes_to_the_log_of_its_own_call() {
    let python = "
import ctypes, levada, logging
def f():
    ctypes.CDLL(None).puts(f'C in {levada.context().step}'.encode())
    logging.info('logging in %s', levada.context().step)";
    in_both_runtimes(|user, runtime| {
        user.workflow("app", TWICE, python);
        let (_dev, api) = user.dev(&format!("app --runtime {runtime}"));
        let id = api.run("app", &json!({}))["id"].take();
        let logs = api.get(&format!("/v1/runs/{}/logs", id.as_str().unwrap())).json(200);
        let lines = logs["lines"].as_array().unwrap();
        assert_eq!(lines.len(), 4, "{logs}");
        for line in lines {
            assert!(line["text"].as_str().unwrap().ends_with(line["step"].as_str().unwrap()));
        }
    });
}

#[test]
fn a_progress_bar_shows_while_it_moves() {
    let python = "
import sys, time
def f():
    for n in range(10_000):
        print(f'\\r{n} done', end='', file=sys.stderr)
        time.sleep(0.01)";
    let user = User::new();
    user.workflow("app", &one_call(""), python);
    let (mut dev, api) = user.dev("app");
    let run = api.post("/v1/workflows/app/runs", &json!({})).json(202);
    (0..3).for_each(|_| _ = dev.wait_for(" done"));
    let path = format!("/v1/runs/{}", run["id"].as_str().unwrap());
    assert_eq!(api.get(&path).json(200)["status"], "running");
}

#[test]
fn pools_and_kept_files_serve_a_second_call_wherever_the_data_folder_is() {
    let python = "
import multiprocessing, os, tempfile
EARLY, late = tempfile.mkdtemp(), []
def square(n): return n * n
def f():
    late.append(tempfile.mkdtemp())
    tempfile.mkdtemp(prefix='dropped')
    squares = []
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool: squares += pool.map(square, [3])
    dropped = [name for name in os.listdir(tempfile.gettempdir()) if name.startswith('dropped')]
    return [squares, all(map(os.path.isdir, [EARLY, *late])), len(dropped)]";
    in_both_runtimes(|user, runtime| {
        // The name is that of a standard module.
        user.workflow("app", &TWICE.replace("main.f", "queue.f"), "");
        user.write("app/queue.py", python);
        let (_dev, api) =
            user.dev(&format!("app --runtime {runtime} --data-dir {}", "d".repeat(150)));
        let each = json!([[9, 9, 9], true, 1]);
        assert_eq!(api.output("app", &json!({})), json!([each, each]));
    });
}

#[test]
fn common_libraries_work_on_a_second_call() {
    if !has_libraries() {
        return;
    }
    let user = User::new();
    user.workflow("app", TWICE, include_str!("libraries.py"));
    let (output, log) = user.levada("run app").ends_with(0);
    let output: serde_json::Value = serde_json::from_str(&output).unwrap();
    let after = |calls| json!({"rows": calls, "connections": 1, "sums": [1e6, 1e6], "cached": 4});
    assert_eq!(output, json!([after(1), after(2)]));
    assert_says(&log, &["100%"]);
}
