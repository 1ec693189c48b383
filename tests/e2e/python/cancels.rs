//! Calls that are told to stop, and calls that ask to be made again.

use serde_json::json;

use super::one_call;
use crate::harness::{Finish, User, assert_says, in_both_runtimes};

#[test]
fn a_call_is_told_of_its_timeout_and_then_interrupted() {
    let python = "
import levada, time
def f(how):
    try:
        while how == 'watch' and not levada.context().cancelled: time.sleep(0.01)
        if how == 'sleep': time.sleep(1000)
    except BaseException as error:
        print('got', type(error).__name__)
        raise
    finally:
        print('cleaned up after', how)";
    let coroutine = python
        .replace("def f", "import asyncio\nasync def f")
        .replace("time.sleep", "await asyncio.sleep");
    in_both_runtimes(|user, runtime| {
        for (python, exception) in [(python, "Cancelled"), (&coroutine, "CancelledError")] {
            user.workflow("app", &one_call("timeout: 1s, grace: 2s"), python);
            let (mut dev, api) = user.dev(&format!("app --runtime {runtime}"));
            assert_eq!(api.error("app", &json!({"how": "watch"}))["kind"], "timeout");
            dev.wait_for("cleaned up after watch");
            assert!(!dev.log().contains("got"));
            let error = api.error("app", &json!({"how": "sleep"}));
            assert_says(error["trace"].as_str().unwrap(), &["main.py", "sleep(1000)"]);
            assert_eq!(dev.wait_for("got ").trim(), exception);
            dev.wait_for("cleaned up after sleep");
        }
    });
}

#[test]
fn a_command_gets_sigterm_before_it_is_killed() {
    let yaml =
        "functions: {f: {command: [sh, job.sh], timeout: 1s, grace: 2s}}\nsteps: [{call: f}]";
    in_both_runtimes(|user, runtime| {
        user.workflow("app", yaml, "");
        user.write(
            "app/job.sh",
            "trap 'echo saved >&2; exit' TERM\npython3 -c 'import time; time.sleep(99)'",
        );
        let (mut dev, api) = user.dev(&format!("app --runtime {runtime}"));
        assert_eq!(api.error("app", &json!({}))["kind"], "timeout");
        dev.wait_for("saved");
    });
}

#[test]
fn a_retry_that_a_function_asks_for_waits_uses_no_attempt_and_has_a_limit() {
    let python = "
import levada, time
calls = []
def f(times, after):
    calls.append(time.monotonic())
    if len(calls) <= times: raise levada.Retry(after=after)
    return [levada.context().attempt, len(calls), calls[-1] - calls[0] >= times * after]";
    let user = User::new();
    user.workflow("app", &one_call("timeout: 1s"), python);
    let run = |input: &str| user.levada(&format!("run app --input {input}"));
    assert_eq!(run(r#"{"times":3,"after":0.5}"#).json(), json!([1, 4, true]));
    assert_says(&run(r#"{"times":999,"after":0}"#).fails(1), &["Retry", "100 times"]);
    assert_says(&run(r#"{"times":1,"after":9999}"#).fails(1), &["0 to 3600 seconds"]);
}

#[test]
fn a_retry_holds_the_other_calls_of_a_function_that_has_a_rate() {
    let yaml = "functions: {f: {handler: main.f, rate: 1/s, max_instances: 1}}
steps: [{foreach: [1, 2, 3], as: n, steps: [{call: f}]}]";
    let python = "
import levada, time
first = []
def f():
    first.append(time.monotonic())
    if len(first) == 1: raise levada.Retry(after=3)
    return time.monotonic() - first[0] >= 3";
    let user = User::new();
    user.workflow("app", yaml, python);
    assert_eq!(user.levada("run app").json(), json!([true, true, true]));
}
