//! What the page says while a daemon is away, and afterwards.

use rustix::process::Signal;
use serde_json::json;

use super::{assert_no_faults, logged_in, open_run, start, visit};
use crate::harness::{Api, Cluster, TOKEN, User, eventually};

#[test]
fn a_lost_node_a_lost_controller_and_a_hung_agent_are_each_shown_and_remembered() {
    let mut cluster = Cluster::start(3, "", "");
    cluster.deploy("held", "steps: [{wait: approval}]", "");
    let api = cluster.agent(0);
    let [run, elsewhere] = [0, 2].map(|home| start(&cluster.agent(home), "held", &json!({})));
    let Some(browser) = logged_in(&cluster.user, &api.url) else { return };
    let status_is =
        |node: &str, status| browser.sees(&format!("[data-node={node}] .badge"), &[status]);
    browser.click("Nodes");
    browser.counts(".node [data-status=up]", 3);

    cluster.agents[2] = None;
    status_is("n2", "down");
    browser.sees(".outages", &["n2", "still going on"]);
    browser.click("Runs");
    browser.sees("main", &["No answer from n2", "waiting for approval"]);
    visit(&browser, &format!("runs/{}", elsewhere["id"].as_str().unwrap()));
    browser.sees("main", &["n2, which is this run's home, cannot be reached"]);
    cluster.start_agent(2, "");
    browser.sees(".waiting", &["approval"]);
    cluster.wait_for_status(2, "up");
    open_run(&browser, &run);
    browser.sees("main", &["Node n2 went down during this run", "That ended on"]);

    // With no controller to say so, a node that has stopped is still not called up.
    cluster.controller = None;
    browser.click("Nodes");
    browser.sees("main", &["cannot reach the controller"]);
    cluster.agents[1] = None;
    status_is("n1", "not answering");
    browser.photograph("controller-down");
    visit(&browser, "workflows/held");
    browser.sees("#versions", &["needs the controller"]);
    browser.sees("svg", &["wait"]);
    open_run(&browser, &run);
    browser.click("Send the signal");
    browser.click("Send");
    browser.sees("h1", &["succeeded"]);
    cluster.start_controller();
    cluster.start_agent(1, "");
    browser.click("Nodes");
    browser.counts(".node [data-status=up]", 3);
    browser.counts("main .bad", 0);
    browser.sees(".outages", &["the controller", "n2"]);

    let agent = cluster.agents[0].as_ref().unwrap();
    agent.signal(Signal::STOP);
    browser.sees("#trouble", &["does not answer", "What you see is from"]);
    assert_eq!(browser.count(".node [data-status=unknown]"), 3);
    browser.photograph("agent-hung");
    agent.signal(Signal::CONT);
    browser.sees("#gap", &["did not answer from"]);
    browser.counts(".node [data-status=up]", 3);
    browser.counts("#trouble", 0);
    assert_no_faults(&browser);
}

#[test]
fn a_restart_of_dev_refuses_no_good_token_and_logs_nobody_out() {
    let user = User::new();
    user.workflow("plain", "steps: [{value: 1}]", "");
    let listen = format!("127.{}.{}.1:7400", fastrand::u8(1..), fastrand::u8(..));
    let dev =
        || user.spawn(user.levada("dev plain --listen").arg(&listen).env("LEVADA_TOKEN", TOKEN));
    let api = Api::new(&format!("http://{listen}"), TOKEN);
    let mut first = dev();
    first.wait_for("Ready at");
    let Some(browser) = logged_in(&user, &api.url) else { return };
    browser.click("plain");
    browser.sees("main", &["No runs"]);
    first.signal(Signal::INT);
    first.wait();
    browser.sees("#trouble", &["does not answer"]);

    let mut second = dev();
    eventually("the first success", || {
        // It asks as fast as it can, since an agent is soon past its start.
        let mut answers =
            (0..200).filter_map(|_| api.try_send("GET", "/v1/token", "text/plain", b"").ok());
        answers.find(|answer| answer.status != 503).map(|answer| answer.json(200))
    });
    second.wait_for("Ready at");
    api.run("plain", &json!({}));
    browser.sees(".runs", &["succeeded"]);
    browser.sees("#gap", &["did not answer from"]);
    assert_no_faults(&browser);
}

#[test]
fn with_a_database_a_run_whose_home_is_lost_is_approved_and_run_again() {
    let Some((_postgres, mut cluster)) = Cluster::with_database(2, "") else { return };
    cluster.deploy("held", "steps: [{wait: approval}]", "");
    let api = cluster.agent(0);
    let run = start(&cluster.agent(1), "held", &json!({"item": "kettle"}));
    let Some(browser) = logged_in(&cluster.user, &api.url) else { return };
    cluster.lose_agent(1);
    cluster.wait_for_status(1, "down");
    let is_taken_over = || api.metric("runs_taken_over_total", &[]) > 0.0;
    eventually("the takeover", || is_taken_over().then_some(()));

    open_run(&browser, &run);
    browser.sees("main", &["Node n1 went down during this run", "It is still down", "kettle"]);
    browser.click("Send the signal");
    browser.photograph("node-down");
    browser.click("Send");
    browser.sees("h1", &["succeeded"]);
    browser.click("Run again");
    browser.click("Start a new run");
    browser.sees("main", &["Waiting for approval", "kettle"]);
    assert_no_faults(&browser);
}
