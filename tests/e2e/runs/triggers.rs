//! Runs that no client starts: schedules and webhooks.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::ended;
use crate::harness::{Api, Cluster, Finish, eventually};

/// The seconds for which runs were started, in order.
fn firings(api: &Api, workflow: &str) -> Vec<u64> {
    let page = api.get(&format!("/v1/runs?workflow={workflow}&limit=1000")).json(200);
    let second = |run: &Value| {
        let key = run["key"].as_str().unwrap();
        humantime::parse_rfc3339(&key[key.len() - 20..])
            .unwrap()
            .duration_since(UNIX_EPOCH)
            .unwrap()
            .as_secs()
    };
    let mut seconds: Vec<u64> = page["runs"].as_array().unwrap().iter().map(second).collect();
    seconds.sort_unstable();
    seconds
}

#[test]
fn a_schedule_starts_one_run_for_each_firing_across_crashes_and_a_drain() {
    let mut cluster = Cluster::start(1, "", "");
    for missed in ["all", "skip"] {
        let schedule = format!(
            "{{cron: '* * * * * *', timezone: Asia/Kathmandu, input: 7, missed: {missed}, overlap: allow}}"
        );
        cluster.deploy(
            missed,
            &format!(
                "schedules: [{schedule}]\nsteps: [{{value: '${{ [input, run.scheduled_at] }}'}}]"
            ),
            "",
        );
    }
    let catch_up = |api: Api| {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
        eventually("a firing", || {
            ["all", "skip"].iter().all(|name| firings(&api, name).last() > Some(&now)).then_some(())
        });
    };
    for pause in [0, 3] {
        catch_up(cluster.agent(0));
        cluster.agents[0] = None;
        std::thread::sleep(Duration::from_secs(pause));
        cluster.start_agent(0, "");
    }
    catch_up(cluster.agent(0));
    cluster.add_agent();
    cluster.levada("drain n0").ends_with(0);
    let api = cluster.agent(1);
    catch_up(api.clone());
    let (all, skip) = (firings(&api, "all"), firings(&api, "skip"));
    assert!(all.windows(2).all(|pair| pair[1] == pair[0] + 1), "{all:?}");
    assert!(
        skip.is_sorted_by(|a, b| a < b) && skip.windows(2).any(|pair| pair[1] > pair[0] + 1),
        "{skip:?}"
    );

    let latest = api.get("/v1/runs?workflow=all&limit=1").json(200)["runs"][0].take();
    let output = ended(&api, latest["id"].as_str().unwrap())["output"].take();
    assert!(
        output[0] == 7 && latest["key"].as_str().unwrap().ends_with(output[1].as_str().unwrap()),
        "{output}"
    );
    api.with_key(latest["key"].as_str().unwrap())
        .post("/v1/workflows/all/runs", &json!(7))
        .json(400);
}

#[test]
fn a_webhook_starts_its_workflow_with_the_request_as_it_came() {
    let cluster = Cluster::start(1, "", "");
    cluster.deploy(
        "hooked",
        "steps: [{value: '${ [input.headers[\"content-type\"], string(input.body)] }'}]",
        "",
    );
    let token = |options| {
        cluster.levada(&format!("token create --role {options}")).ends_with(0).0.trim().to_owned()
    };
    let (hook, anyone) = (token("hook --workflow hooked"), Api::new(&cluster.agent(0).url, ""));
    let send = |token: &str| {
        anyone.send("POST", &format!("/v1/hooks/{token}"), "application/json", b"{ not json")
    };
    let run = send(&hook).json(202);
    assert_eq!(run["output"], Value::Null);
    assert_eq!(
        ended(&cluster.agent(0), run["id"].as_str().unwrap())["output"],
        json!(["application/json", "{ not json"])
    );
    send("wrong").json(401);
    send(&token("admin")).json(403);
    cluster.levada("token create --role hook").fails(2);
    cluster.levada("token revoke").arg(&hook).ends_with(0);
    send(&hook).json(401);
}
