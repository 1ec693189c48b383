//! Work that must not hold up other runs. `cargo xtask bench stalls` times it.

use serde_json::json;

use super::{ended, start};
use crate::harness::{Cluster, eventually};

const COSTLY: &str = "size(lists.range(1200).map(a, size(lists.range(1200).filter(b, b == a))))";
const CALL: &str = "functions: {f: {handler: main.f}}\nsteps: [{call: f}]";

#[test]
fn other_runs_and_a_cancel_pass_a_run_of_costly_expressions() {
    let cluster = Cluster::start(1, "", "");
    // It would take many minutes.
    let steps = format!(
        "[{{foreach: '${{ lists.range(4000) }}', as: item, steps: [{{value: '${{ {COSTLY} }}'}}]}}]"
    );
    cluster.deploy("costly", &format!("steps: {steps}"), "");
    cluster.deploy("quick", CALL, "def f(): return 7");
    let api = cluster.agent(0);
    let costly = start(&api, "costly", &json!({}));
    (0..20).for_each(|_| assert_eq!(api.output("quick", &json!({})), 7));
    assert_eq!(api.get(&format!("/v1/runs/{costly}")).json(200)["status"], "running");
    api.post(&format!("/v1/runs/{costly}/cancel"), &json!({}));
    assert_eq!(ended(&api, &costly)["status"], "cancelled");
    assert!(api.metric("loop_longest_pause_seconds", &[]) > 0.0);
}

#[test]
fn a_deleted_workflow_leaves_no_metric_series() {
    let cluster = Cluster::start(1, "", "");
    cluster.deploy("app", CALL, "def f(): return 7");
    (0..25).for_each(|_| assert_eq!(cluster.agent(0).output("app", &json!({})), 7));
    let have_series = || {
        [cluster.api(), cluster.agent(0)]
            .map(|api| String::from_utf8_lossy(&api.get("/metrics").body).contains("\"app\""))
    };
    eventually("a new plan to be counted", || (have_series() == [true; 2]).then_some(()));
    assert_eq!(cluster.api().send("DELETE", "/v1/workflows/app", "text/plain", b"").status, 204);
    eventually("the series to go", || (have_series() == [false; 2]).then_some(()));
}
