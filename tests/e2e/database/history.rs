//! Listing and deleting the runs in the database.

use std::collections::BTreeSet;

use serde_json::json;

use crate::harness::{Cluster, Finish, eventually};

const CHECK: &str = "
functions: {f: {handler: main.f}}
steps: [{call: f, with: {number: '${ input }'}}]";

const PYTHON: &str = "
def f(number):
    assert number % 3
    return bytes(2_000_000 if number == 1 else 10)";

#[test]
fn pages_and_filters_cover_the_runs_of_all_homes_once() {
    let Some((_postgres, cluster)) = Cluster::with_database(2, "") else { return };
    cluster.deploy("check", CHECK, PYTHON);
    let runs = Vec::from_iter((0..30).map(|n| cluster.agent(n % 2).run("check", &json!(n))));
    for status in ["succeeded", "failed"] {
        let (mut listed, mut cursor) = (Vec::new(), String::new());
        loop {
            let path = format!("/v1/runs?status={status}&limit=4{cursor}");
            let page = cluster.agent(0).get(&path).json(200);
            listed.extend(page["runs"].as_array().unwrap().iter().map(|run| run["id"].to_string()));
            let Some(next) = page["next"].as_str() else { break };
            cursor = format!("&cursor={next}");
        }
        let newest_first = runs.iter().rev().filter(|run| run["status"] == status);
        assert_eq!(listed, Vec::from_iter(newest_first.map(|run| run["id"].to_string())));
        assert_eq!(BTreeSet::from_iter(listed).len(), if status == "failed" { 10 } else { 20 });
    }
}

#[test]
fn runs_past_their_age_leave_nothing_in_the_database() {
    let Some((postgres, cluster)) = Cluster::with_database(1, "--history-age 5s") else { return };
    cluster.deploy("check", CHECK, PYTHON);
    let rows = || {
        let tables = ["runs", "slots", "chunks", "large_values", "dropped_runs"];
        tables.map(|table| postgres.query(&format!("select count(*) from levada.{table}")))
    };
    let api = cluster.agent(0).with_key("first");
    let first = api.run("check", &json!(1));
    assert_ne!(postgres.query("select count(*) from levada.chunks"), "0");
    cluster.agent(0).error("check", &json!(3));

    eventually("the rows to go", || (rows() == ["0"; 5]).then_some(()));
    assert_eq!(api.get(&format!("/v1/runs/{}", first["id"].as_str().unwrap())).status, 404);
    assert_ne!(api.run("check", &json!(1))["id"], first["id"]);
}

#[test]
fn runs_that_a_removed_node_had_half_moved_in_are_dropped() {
    let Some((postgres, cluster)) = Cluster::with_database(2, "") else { return };
    cluster.deploy("check", CHECK, PYTHON);
    cluster.agent(0).run("check", &json!(2));
    postgres.query("update levada.runs set term = (select -1 - min(node) from levada.terms)");
    cluster.levada("drain n0 --remove --lose-runs").ends_with(0);
    let slots = || postgres.query("select count(*) from levada.slots");
    eventually("the rows to go", || (slots() == "0").then_some(()));
}
