//! Several controllers, of which one leads.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Api, Cluster, Finish, TOKEN, assert_says, eventually};

fn leads(controller: &Api) -> bool {
    controller.metric("leader", &[]) == 1.0
}

#[test]
fn agents_join_tokens_and_logins_outlive_the_leader() {
    let Some((_postgres, mut cluster)) = Cluster::with_database(1, "") else { return };
    let (_second, standby) = cluster.add_controller(2);
    let yaml = "functions: {f: {handler: main.f, secrets: [WORD]}}\nsteps: [{call: f}]";
    let python = "import os\ndef f(): return os.environ['WORD']";
    cluster.user.write("word", "sesame");
    let word = fs::File::open(cluster.user.path("word")).unwrap();
    // A standby passes requests on.
    cluster.levada("secret set WORD --url").arg(&standby.url).stdin(word).ends_with(0);
    cluster.deploy("before", yaml, python);
    cluster.levada("login").arg(cluster.api().url).ends_with(0);
    let (join, _) = cluster.levada("token create --role join").ends_with(0);
    assert_says(&cluster.levada("nodes").ends_with(0).0, &["leader", "standby", "has all runs"]);

    cluster.controller = None;
    fs::remove_dir_all(cluster.user.path("controller")).unwrap();
    cluster.user.workflow("after", yaml, python);
    cluster.user.levada("deploy after").ends_with(0);
    assert!(leads(&standby));
    cluster.agents.push(None);
    cluster.start_agent(1, &format!("--join {join}"));
    cluster.user.levada("drain n0").ends_with(0);
    for workflow in ["before", "after"] {
        assert_eq!(cluster.agent(1).output(workflow, &json!({})), "sesame");
    }
    assert_says(&cluster.user.levada("audit").ends_with(0).0, &["before", "after", "WORD"]);
}

#[test]
fn a_leader_that_thaws_changes_nothing_on_its_own() {
    let Some((_postgres, cluster)) = Cluster::with_database(1, "") else { return };
    let (_second, standby) = cluster.add_controller(2);
    let signal = |signal| cluster.controller.as_ref().unwrap().signal(signal);
    let create = |api: &Api, name| api.post("/v1/tokens", &json!({"role": "read", "name": name}));

    signal(Signal::STOP);
    let made = std::thread::scope(|scope| {
        // This request lies in its socket when it thaws.
        let stale = scope.spawn(|| create(&Api::new(&cluster.api().url, TOKEN), "stale"));
        eventually("a new leader", || leads(&standby).then_some(()));
        create(&standby, "fresh").json(201);
        signal(Signal::CONT);
        stale.join().unwrap().status == 201
    });
    eventually("it to follow", || (!leads(&cluster.api())).then_some(()));
    for api in [cluster.api(), standby, cluster.agent(0)] {
        eventually("all to agree", || {
            let tokens = String::from_utf8(api.get("/v1/tokens").body).unwrap();
            (tokens.contains("fresh") && tokens.contains("stale") == made).then_some(())
        });
    }
}
