//! What a run keeps of its finished work under the default durability, and what a frozen node may do.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use super::{PYTHON, calls, ended, names_called, remove, start, wait_for_calls};
use crate::harness::{Cluster, Finish, User, eventually};

#[test]
fn a_crash_repeats_little_finished_work_and_a_redrive_on_mended_code_none() {
    let python = |last: &str| {
        format!(
            "{PYTHON}\ndef work(name):\n    step(name)\n    time.sleep(0.5)\n    if name == 'n':\n        {last}"
        )
    };
    let steps =
        ('a'..='n').map(|name| format!("\n  - {{id: {name}, call: work, with: {{name: {name}}}}}"));
    let yaml =
        format!("functions: {{work: {{handler: main.work}}}}\nsteps:{}", String::from_iter(steps));
    let mut cluster = Cluster::start(1, "", "");
    cluster.deploy("app", &yaml, &python("raise ValueError"));
    let run = start(&cluster.agent(0), "app", &json!({}));
    eventually("the 11th step", || names_called(&cluster.user).contains('k').then_some(()));
    cluster.agents[0].take().unwrap().signal(Signal::KILL);
    cluster.start_agent(0, "");
    assert_eq!(ended(&cluster.agent(0), &run)["error"]["step"], "n");
    let called = names_called(&cluster.user);
    println!("{} calls: {called}", called.len());
    assert!(called.len() <= 17, "{called}");

    remove(&cluster.user, "calls");
    cluster.deploy("app", &yaml, &python("return 'mended'"));
    assert_eq!(cluster.levada(&format!("redrive {run} --latest")).json(), "mended");
    assert_eq!(names_called(&cluster.user), "n");
}

#[test]
fn a_value_that_is_left_out_costs_no_later_work_and_is_made_again_if_it_is_needed() {
    let yaml =
        "functions: {make: {handler: main.make}, f: {handler: main.step}, use: {handler: main.use}}
steps:
  - {call: make}
  - {call: use, with: {data: '${ make.data }'}}
  - {id: last, call: f, with: {name: l, data: '${ use }'}}";
    let python = format!(
        "{PYTHON}
def make(): return step('m', {{'data': bytes(40 << 20)}})
def use(data): return step('u', len(data))"
    );
    // The value is too large for this node to keep, however long its call took.
    let cluster = Cluster::start(1, "", "--memory 300Mi");
    let (user, api) = (&cluster.user, cluster.agent(0));
    for (fails, options, expected) in
        [("l", "", "mull"), ("l", " --latest", "mull"), ("u", "", "mumul")]
    {
        cluster.deploy("app", yaml, &python);
        user.write(&format!("fail-{fails}"), "");
        let run = api.run("app", &json!({}))["id"].take();
        remove(user, &format!("fail-{fails}"));
        cluster.deploy("app", &format!("{yaml}\ndescription: new"), &python);
        let mut redrive = cluster.levada(&format!("redrive {}{options}", run.as_str().unwrap()));
        assert_eq!((redrive.json(), names_called(user)), (json!(40 << 20), expected.to_owned()));
        remove(user, "calls");
    }
}

/// The agent with this step in the plan of `app`.
fn agent_of(cluster: &Cluster, step: &str) -> usize {
    let plan = cluster.wait_for_plan("app", |_| true);
    let mut groups = plan["groups"].as_array().unwrap().iter();
    let group = groups.find(|group| group["steps"].as_array().unwrap().contains(&json!(step)));
    group.unwrap()["nodes"][0].as_str().unwrap()[1..].parse().unwrap()
}

#[test]
fn the_loss_of_a_node_that_has_done_its_part_repeats_no_finished_call() {
    let yaml = "functions: {a: {handler: main.step, avoid: [b]}, b: {handler: main.step}}
steps: [{call: a, with: {name: a}}, {foreach: [x, y, z], as: n, concurrency: 1, steps: [{call: b, with: {name: '${ n }'}}]}]";
    let mut cluster = Cluster::start(2, "", "");
    cluster.deploy("app", yaml, PYTHON);
    let (other, home) = (agent_of(&cluster, "a"), cluster.agent(agent_of(&cluster, "b")));
    cluster.user.write("hold-z", "");
    let run = start(&home, "app", &json!({}));
    wait_for_calls(&cluster.user, "axyz");
    // Long enough for the home to collect the records, on a busy machine too.
    std::thread::sleep(Duration::from_secs(4));
    cluster.agents[other].take().unwrap().signal(Signal::KILL);
    wait_for_calls(&cluster.user, "axyzz");
    remove(&cluster.user, "hold-z");
    assert_eq!(ended(&home, &run)["status"], "succeeded");
    assert_eq!(names_called(&cluster.user), "axyzz");
}

#[test]
fn a_node_that_thaws_begins_no_call_of_a_run_that_has_gone_on_without_it() {
    let yaml = "functions: {f: {handler: main.step, max_instances: 1}}
steps:
  - try: [{foreach: '${ input }', as: n, steps: [{id: charge, call: f, with: {name: '${ n }'}}]}]
    finally: [{id: refund, call: f, with: {name: refund}}]";
    let cluster = Cluster::start(2, "", "");
    cluster.deploy("app", yaml, PYTHON);
    let (user, worker) = (&cluster.user, agent_of(&cluster, "charge"));
    let (agent, home) = (cluster.agents[worker].as_ref().unwrap(), cluster.agent(1 - worker));
    let on_worker = || calls(user).iter().filter(|call| call.node == format!("n{worker}")).count();
    // Once the function is known to be quick, calls wait in its instance as well as in the agent.
    let mut names = vec!["q"; 500];
    names[400] = "slow";
    user.write("hold-slow", "");
    let run = start(&home, "app", &json!(names));
    eventually("the slow call", || names_called(user).contains("slow").then_some(()));
    agent.signal(Signal::STOP);
    let begun = on_worker();
    eventually("a recovery", || (names_called(user).matches("slow").count() == 2).then_some(()));
    remove(user, "hold-slow");
    assert_eq!(ended(&home, &run)["status"], "succeeded");
    agent.signal(Signal::CONT);
    let api = cluster.agent(worker);
    eventually("it to drop the run", || (api.metric("engine_entries", &[]) == 0.0).then_some(()));
    assert_eq!(on_worker(), begun);
}

#[test]
fn a_loop_with_more_calls_than_fit_in_a_batch_is_kept_whole() {
    let yaml = "functions: {next: {handler: main.next}, f: {handler: main.step}}
steps:
  - {id: count, loop: 0, as: n, while: '${ n < 5000 }', steps: [{call: next, with: {n: '${ n }'}}]}
  - {call: f, with: {name: f, data: '${ count }'}}";
    let user = User::new();
    user.workflow("app", yaml, &format!("{PYTHON}\ndef next(n): return step('.', n + 1)"));
    user.write("fail-f", "");
    let (_dev, api) = user.dev("app --nodes 2");
    let run = api.run("app", &json!({}))["id"].take();
    ["fail-f", "calls"].iter().for_each(|file| remove(&user, file));
    let path = format!("/v1/runs/{}/redrive?wait=true", run.as_str().unwrap());
    assert_eq!(api.post(&path, &json!({})).json(200)["output"], 5000);
    assert_eq!(names_called(&user), "f");
}
