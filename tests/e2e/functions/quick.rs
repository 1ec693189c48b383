//! Quick calls wait in their instance, several at a time. None of that may show.

use serde_json::{Value, json};

use crate::harness::{Api, User, assert_says, in_both_runtimes};

const ITEMS: u64 = 2000;
const EACH: &str = "
durability: none
functions: {work: {handler: main.work, timeout: 1m}}
steps:
  - foreach: ${ lists.range(input) }
    as: n
    steps:
      - try: [{id: work, call: work, with: {n: '${ n }'}}]
        catch: [{value: '${ error.kind }'}]
";

fn run_each(user: &User, runtime: &str, python: &str, check: impl FnOnce(&Api, Value)) {
    user.workflow("each", EACH, python);
    let (_dev, api) = user.dev(&format!("each --runtime {runtime}"));
    check(&api, api.run("each", &json!(ITEMS)));
}

#[test]
fn a_crash_among_quick_calls_fails_that_call_alone_and_none_runs_twice() {
    let user = User::new();
    let python = "
import os
seen = os.open('../seen', os.O_WRONLY | os.O_APPEND | os.O_CREAT)
def work(n):
    os.write(seen, b'%d ' % n)
    if n % 400 == 399: os._exit(3)
    return n
";
    run_each(&user, "process", python, |_, run| {
        let expected = (0..ITEMS).map(|n| if n % 400 == 399 { json!("crashed") } else { json!(n) });
        assert_eq!(run["output"], Value::from_iter(expected));
    });
    let seen = std::fs::read_to_string(user.path("seen")).unwrap();
    let mut seen: Vec<u64> = seen.split_whitespace().map(|n| n.parse().unwrap()).collect();
    seen.sort();
    assert!(seen.into_iter().eq(0..ITEMS));
}

#[test]
fn what_a_quick_call_prints_raises_or_returns_at_length_is_its_own() {
    let python = "
def work(n):
    if n % 97 == 0: print(n)
    if n % 89 == 0: raise ValueError
    return str(n) * 3000 if n % 83 == 0 else n
";
    in_both_runtimes(|user, runtime| {
        run_each(user, runtime, python, |api, run| {
            let expected = (0..ITEMS).map(|n| match (n % 89, n % 83) {
                (0, _) => json!("exception"),
                (_, 0) => json!(n.to_string().repeat(3000)),
                _ => json!(n),
            });
            assert!(run["output"] == Value::from_iter(expected));
            let logs = api.get(&format!("/v1/runs/{}/logs", run["id"].as_str().unwrap())).json(200);
            let lines = logs["lines"].as_array().unwrap();
            assert_eq!(lines.len(), (0..ITEMS).step_by(97).count());
            for line in lines {
                assert_eq!(line["text"], line["items"][0].to_string(), "{line}");
            }
        });
    });
}

#[test]
fn quick_calls_do_not_stay_behind_one_that_turns_out_slow() {
    let python = "
import os, time
def work(n):
    while n % 500 == 100 and not os.path.exists(f'../{n + 1}'): time.sleep(0.01)
    if n % 500 == 101: open(f'../{n}', 'w').close()
    return n
";
    run_each(&User::new(), "process", python, |_, run| {
        assert_eq!(run["output"], Value::from_iter(0..ITEMS));
    });
}

#[cfg(target_arch = "x86_64")]
#[test]
fn nonsense_in_a_slot_ends_that_instance_alone() {
    let user = User::new();
    let python = "
import sys
def work(frame):
    if frame and sys._getframe(2).f_locals['ring'].answer(bytes(frame)):
        __import__('time').sleep(60)
    return 'well'
";
    let yaml = "functions: {work: {handler: main.work}}
steps: [{call: work, with: {frame: '${ input }'}}]";
    user.workflow("rogue", yaml, python);
    let (_dev, api) = user.dev("rogue");
    // Too long, of no kind, cut short, and two that are out of turn.
    let frames = [
        json!([255, 255, 255, 127, 18]),
        json!([0, 0, 0, 0, 99]),
        json!([2, 0, 0, 0, 18, 0, 0]),
        json!([0, 0, 0, 0, 16]),
        json!([8, 0, 0, 0, 17, 0, 0, 0, 1, 0, 0, 0, 0]),
    ];
    for frame in frames {
        assert_says(
            api.error("rogue", &frame)["message"].as_str().unwrap(),
            &["broke the protocol"],
        );
        assert_eq!(api.output("rogue", &json!(null)), "well");
    }
}
