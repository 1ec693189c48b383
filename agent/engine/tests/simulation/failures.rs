use std::time::Duration;

use levada_proto::{Failure, FailureKind};
use levada_sim::json;
use serde_json::json;

use crate::cluster::{Behaviour, Cluster, after_ms};

fn workflow(settings: &str, rest: &str) -> String {
    format!("name: test\nfunctions:\n  f: {{handler: m.f, {settings}}}\n{rest}")
}

fn raises(types: &[&str]) -> Behaviour {
    let mut failure = Failure::new(FailureKind::Exception, "no luck");
    failure.types = types.iter().map(|name| name.to_string()).collect();
    (Duration::from_millis(1), Err(failure))
}

#[test]
fn retries_back_off_up_to_the_most_and_keep_their_arguments() {
    let settings = "retry: {attempts: 6, backoff: 1s, max_backoff: 5s}";
    let yaml = workflow(settings, "steps: [{call: f, with: {x: '${ input }'}}]");
    let mut cluster = Cluster::new(&yaml, 1, 0);
    let outcome = cluster.run(json!(7), |call| match call.attempt {
        6 => after_ms(1, call.arguments.clone()),
        _ => raises(&["OSError"]),
    });
    assert_eq!(json(&outcome.unwrap()), json!({"x": 7}));
    let waits =
        cluster.calls.windows(2).map(|pair| (pair[1].started - pair[0].ended).as_secs_f64());
    let bounds = [1.0..=1.5, 2.0..=3.0, 4.0..=5.0, 5.0..=5.0, 5.0..=5.0];
    assert_eq!(waits.zip(bounds).filter(|(wait, bounds)| bounds.contains(wait)).count(), 5);
}

#[test]
fn only_listed_errors_are_retried_and_base_classes_count() {
    let yaml = workflow("retry: {attempts: 3, errors: [OSError]}", "steps: [{call: f}]");
    for (types, attempts) in [(&["TimeoutError", "OSError"][..], 3), (&["KeyError"], 1)] {
        let failure = Cluster::new(&yaml, 2, 0).run(json!({}), |_| raises(types)).unwrap_err();
        assert_eq!((failure.attempts, failure.step.as_deref()), (attempts, Some("f")));
    }
}

#[test]
fn a_call_that_times_out_is_cancelled_and_its_late_answer_is_ignored() {
    let settings = "timeout: 1s, retry: {attempts: 2, errors: [timeout]}";
    let mut cluster = Cluster::new(&workflow(settings, "steps: [{call: f}]"), 1, 0);
    let outcome = cluster.run(json!({}), |call| match call.attempt {
        1 => after_ms(1200, json!("late")),
        _ => after_ms(900, json!("second")),
    });
    assert_eq!(json(&outcome.unwrap()), "second");
    assert!(cluster.calls[0].cancelled);
    assert_eq!(cluster.calls[0].ended, Duration::from_secs(1));
}

#[test]
fn a_failure_cancels_its_siblings_on_every_node() {
    let steps = "steps:\n- foreach: [0, 1, 2]\n  as: n\n  steps:\n  - parallel:\n    \
                 - {id: slow, call: f}\n    - {id: bad, call: f}";
    for seed in 0..50 {
        let mut cluster = Cluster::new(&workflow("", steps), 3, seed);
        let outcome = cluster.run(json!({}), |call| match (&*call.step, &*call.scope) {
            ("bad", [1]) => raises(&["ValueError"]),
            _ => after_ms(100_000, json!(null)),
        });
        let failure = outcome.unwrap_err();
        assert_eq!((failure.step.as_deref(), &*failure.items), (Some("bad"), &[1][..]));
        let left_running = cluster.calls.iter().filter(|call| !call.cancelled).count();
        assert_eq!(left_running, 1, "seed {seed}");
    }
}

#[test]
fn a_fail_step_carries_its_type_and_data_home() {
    let steps = "steps:\n- call: f\n- fail: {type: Declined, message: 'no ${ f }', data: [1]}";
    let mut cluster = Cluster::placed(&workflow("", steps), 2, 0, |_| 1);
    let failure = cluster.run(json!({}), |_| after_ms(1, json!("funds"))).unwrap_err();
    assert_eq!((failure.kind, &*failure.message), (FailureKind::Failed, "no funds"));
    assert_eq!((&*failure.types, json(&failure.data)), (&["Declined".to_owned()][..], json!([1])));
}

#[test]
fn a_value_of_the_wrong_type_fails_as_an_expression() {
    for (step, message) in [
        ("{foreach: '${ input }', as: x, steps: [{call: f}]}", "`foreach` must be a list"),
        ("{switch: [{when: '${ input }', steps: [{call: f}]}]}", "`when` must be true or false"),
        ("{call: f, with: '${ input }'}", "`with` must be a map of arguments"),
    ] {
        let mut cluster = Cluster::new(&workflow("", &format!("steps: [{step}]")), 2, 0);
        let failure = cluster.run(json!("text"), |_| unreachable!()).unwrap_err();
        assert_eq!(failure.kind, FailureKind::Expression);
        assert_eq!(failure.message, format!("{message}, but it is a string"));
    }
}

#[test]
fn in_a_try_nothing_runs_beside_an_attempt_that_timed_out() {
    let steps = "steps: [{try: [{id: slow, call: f}], catch: [{id: undo, call: f}]}]";
    let mut cluster = Cluster::new(&workflow("timeout: 1s, retry: {attempts: 2}", steps), 1, 0);
    let outcome = cluster.run(json!({}), |call| {
        after_ms(if call.step == "slow" { 5000 } else { 1 }, json!(call.step))
    });
    assert_eq!((json(&outcome.unwrap()), cluster.calls.len()), (json!("undo"), 3));
    assert!(cluster.calls.windows(2).all(|pair| pair[0].stopped <= pair[1].started));
}
