//! The database goes away, or goes back in time.

use serde_json::json;

use super::{deploy_order, ended, finish_order, post_patiently, start_order, start_waiting};
use crate::harness::{Cluster, assert_says, eventually, own_address};

#[test]
fn while_the_database_is_away_durable_runs_wait_and_the_others_go_on() {
    let Some((mut postgres, cluster)) = Cluster::with_database(2, "") else { return };
    deploy_order(&cluster);
    cluster.deploy("quick", "durability: none\nsteps: [{value: '${ input + 1 }'}]", "");
    let api = cluster.agent(0);
    let id = start_waiting(&api, 1);

    postgres.crash();
    eventually("it to notice", || (api.metric("database_away", &[]) == 1.0).then_some(()));
    let refused = api.post("/v1/workflows/order/runs", &json!(2));
    assert_says(&refused.json(503).to_string(), &["database"]);
    assert!(refused.headers.contains_key("retry-after"));
    // By then every lease has run out.
    let leads = || cluster.api().metric("leader", &[]) == 1.0;
    eventually("the leader to step down", || (!leads()).then_some(()));
    assert_eq!(api.output("quick", &json!(1)), 2);

    postgres.restart();
    finish_order(&cluster.user, &api, &id, 1);
    start_order(&api, 3);
    let listed = api.get("/v1/runs?workflow=order").json(200);
    assert_eq!(listed["runs"].as_array().unwrap().len(), 2, "{listed}");
    eventually("it to lead again", || leads().then_some(()));
    cluster.deploy("later", "steps: [{value: 1}]", "");
}

#[test]
fn a_database_that_has_gone_back_in_time_is_reported_and_the_cluster_goes_on() {
    let Some((postgres, cluster)) = Cluster::with_database(1, "") else { return };
    deploy_order(&cluster);
    let api = cluster.agent(0);
    let kept = start_waiting(&api, 1);
    let mut backup = postgres.back_up();
    let lost = start_waiting(&api, 2);

    drop(postgres);
    backup.restart();
    eventually("the report", || {
        let nodes = cluster.api().get("/v1/nodes");
        String::from_utf8_lossy(&nodes.body).contains("gone back in time").then_some(())
    });
    assert_eq!(cluster.api().metric("database_rewound", &[]), 1.0);
    let doctor = cluster.levada("doctor").output().unwrap();
    assert_says(&String::from_utf8_lossy(&doctor.stdout), &["gone back in time", "has no standby"]);
    finish_order(&cluster.user, &api, &kept, 1);
    eventually("the later run to be unknown", || {
        (api.get(&format!("/v1/runs/{lost}")).status == 404).then_some(())
    });
}

#[test]
fn sessions_do_not_pile_up_while_the_standby_is_away() {
    let Some((postgres, cluster)) = Cluster::with_database(2, "") else { return };
    cluster.deploy("one", "steps: [{value: 1}]", "");
    postgres.wait_for_standbys();
    let given_up = || postgres.log().matches("due to lock timeout").count();
    eventually("many attempts", || (given_up() > 12).then_some(()));
    let waiting = "select count(*) from pg_stat_activity where wait_event_type = 'Lock'";
    assert!(postgres.query(waiting).parse::<u32>().unwrap() <= 12);
    let refusal = cluster.agent(0).post("/v1/workflows/one/runs", &json!({})).json(503);
    assert_says(&refusal.to_string(), &["database"]);

    let _standby = postgres.start_standby(own_address());
    let run = post_patiently(&cluster.agent(0), "key", "/v1/workflows/one/runs", &json!({}));
    assert_eq!(ended(&cluster.agent(1), run["id"].as_str().unwrap())["output"], 1);
}
