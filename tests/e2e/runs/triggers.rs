//! Runs that no client starts: schedules and webhooks.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::{PYTHON, calls, ended, remove};
use crate::harness::{Api, Cluster, Finish, eventually};

/// The seconds for which runs were started, in order.
pub(super) fn firings(api: &Api, workflow: &str) -> Vec<u64> {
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
        let since = now();
        eventually("a firing", || {
            ["all", "skip"]
                .iter()
                .all(|name| firings(&api, name).last() > Some(&since))
                .then_some(())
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

/// Seconds since 1970.
pub(super) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// Stops the coordinator, and rewrites its timetables as if it had been down for that long. Returns the
/// second up to which the schedules then count as fired.
fn stop_and_backdate(cluster: &mut Cluster, seconds: u64) -> u64 {
    let file = cluster.user.path("n0/schedules.json");
    let stored = || serde_json::from_slice::<Value>(&std::fs::read(&file).ok()?).ok();
    eventually("the timetable", stored);
    cluster.agents[0] = None;
    let (mut stored, seen) = (stored().unwrap(), now() - seconds);
    let tables = stored["contents"].as_object_mut().unwrap().values_mut();
    tables.for_each(|table| *table = json!({"seen": seen, "queue": [], "last": null}));
    cluster.user.write("n0/schedules.json", stored.to_string());
    seen
}

#[test]
fn a_catch_up_loses_no_firing_across_a_crash_and_a_drain() {
    let mut cluster = Cluster::start(1, "", "");
    let yaml = "schedules: [{cron: '* * * * * *', missed: all}]
functions: {f: {handler: main.step}}
steps: [{call: f, with: {name: '${ run.scheduled_at }'}}]";
    let time = |second| {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(second)).to_string()
    };
    let called = |cluster: &Cluster, second| {
        let name = time(second);
        eventually(&name, || calls(&cluster.user).iter().any(|it| it.name == name).then_some(()));
    };
    cluster.deploy("export", yaml, PYTHON);
    // More is owed than is queued at once, and one of the early runs is held.
    let seen = stop_and_backdate(&mut cluster, 150);
    let hold = format!("hold-{}", time(seen + 5));
    cluster.user.write(&hold, "");
    cluster.start_agent(0, "");
    called(&cluster, seen + 5);
    cluster.agents[0] = None;
    cluster.start_agent(0, "");

    cluster.add_agent();
    let mut drain = cluster.user.spawn(&mut cluster.levada("drain n0"));
    let api = cluster.agent(1);
    let has_schedule =
        || String::from_utf8(api.get("/metrics").body).unwrap().contains("skipped_f");
    eventually("the next coordinator", || has_schedule().then_some(()));
    assert!(!firings(&api, "export").contains(&(seen + 6)), "it overlaps the held run");
    let last = now();
    remove(&cluster.user, &hold);
    assert!(drain.wait().success());
    called(&cluster, last);
    let fired = firings(&api, "export").into_iter().take_while(|second| *second <= last);
    assert_eq!(Vec::from_iter(fired), Vec::from_iter(seen + 1..=last));
}

#[test]
fn every_firing_either_starts_a_run_or_is_counted_as_skipped() {
    let mut cluster = Cluster::start(1, "", "");
    // The first firing's run waits for ever, so every later one is skipped.
    let yaml = "durability: step
schedules: [{cron: '* * * * * *', missed: skip}]
steps: [{wait: never}]";
    cluster.deploy("busy", yaml, "");
    let api = cluster.agent(0);
    let skipped = |labels: &[&str]| api.metric("skipped_firings_total", labels) as u64;
    eventually("two overlaps", || (skipped(&["overlap", "busy"]) >= 2).then_some(()));

    let seen = stop_and_backdate(&mut cluster, 365 * 24 * 3600);
    let restarted = now();
    cluster.start_agent(0, "");
    eventually("an overlap", || (skipped(&["overlap"]) > 0).then_some(()));
    // The stored table has lost track of the first run, so one more has started.
    let [_, second] = firings(&api, "busy")[..] else { panic!("{:?}", firings(&api, "busy")) };
    assert!(second >= restarted);
    assert_eq!(skipped(&["missed"]), second - 1 - seen);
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
