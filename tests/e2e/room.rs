//! How workflows share a node's slots, cores and memory.

use std::thread::available_parallelism;

use serde_json::{Value, json};

use crate::harness::{Api, Cluster, User, eventually};

const PYTHON: &str = "
import os, subprocess, time
def nap(x): time.sleep(x)
def spin(x):
    until = time.process_time() + x
    while time.process_time() < until: pass
def delegate(x): subprocess.run(['python3', '-Bc', f'import main; main.spin({x})'], check=True)
def grow(x):
    if x:
        print('growing')
        held = b'x' * (200 << 20)
        time.sleep(x)
        return len(held) >> 20
    time.sleep(0.3)
";

/// A workflow that calls one function for each item of its input.
fn for_each(function: &str, settings: &str) -> String {
    format!(
        "functions: {{{function}: {{handler: main.{function}, {settings}}}}}
steps: [{{foreach: '${{ input }}', as: x, steps: [{{call: {function}, with: {{x: '${{ x }}'}}}}]}}]"
    )
}

fn of(api: &Api, metric: &str, workflow: &str) -> f64 {
    api.metric(metric, &[&format!("workflow=\"{workflow}\"")])
}

#[test]
fn a_batch_leaves_another_workflow_its_warm_instance_and_room_for_a_deploy() {
    let cluster = Cluster::start(1, "", "--slots 16");
    let (api, yaml) = (cluster.agent(0), for_each("nap", "timeout: 1h"));
    ["batch", "quick"].iter().for_each(|name| _ = cluster.deploy(name, &yaml, PYTHON));
    api.post("/v1/workflows/batch/runs", &json!(vec![3000; 100])).json(202);
    eventually("the batch to grow", || (of(&api, "instances", "batch") >= 12.0).then_some(()));
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(api.output("quick", &json!([0])), json!([null]));
    assert_eq!(of(&api, "cold_starts_total", "quick"), 1.0);
    cluster.deploy("later", &yaml, PYTHON);
    assert_eq!(api.output("later", &json!([0])), json!([null]));
}

#[test]
fn a_busy_function_gets_twice_the_cores_in_instances_even_if_a_subprocess_does_its_work() {
    let (user, cores) = (User::new(), available_parallelism().unwrap().get());
    ["spin", "delegate"].iter().for_each(|name| user.workflow(name, &for_each(name, ""), PYTHON));
    let (_dev, api) = user.dev("spin delegate");
    for name in ["spin", "delegate"] {
        api.output(name, &json!(vec![0.2; 10 * cores]));
        let started = of(&api, "cold_starts_total", name);
        assert!((2.0..=2.0 * cores as f64).contains(&started), "{name} got {started}");
    }
}

#[test]
fn calls_that_wait_for_memory_are_off_the_clock() {
    if !rustix::process::geteuid().is_root() {
        return levada_rig::skip("cgroups need root");
    }
    let user = User::new();
    user.workflow("app", &for_each("grow", "timeout: 6s"), PYTHON);
    user.write("agent.toml", "memory = '512Mi'\nreclaim_after = 2");
    let (dev, api) = user.dev("app --config agent.toml");
    eventually("four instances where one would fit", || {
        api.output("app", &json!(vec![0; 8]));
        let reclaimed = api.metric("memory_reclaimed_bytes", &[]);
        (reclaimed > 4.0 * 200.0 * 1_048_576.0).then_some(())
    });
    // Only one at a time has room to grow, so the last ends after 12 s.
    assert_eq!(api.output("app", &json!(vec![3; 4])), Value::from(vec![200; 4]));
    assert!(api.metric("calls_paused_total", &[]) >= 3.0);
    let repeated = api.metric("calls_repeated_total", &[]) as usize;
    eventually("the log", || {
        (dev.log().matches("] growing").count() == 4 + repeated).then_some(())
    });
}
