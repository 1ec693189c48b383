//! Operating schedules: the list, pauses and backfills.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use super::triggers::{firings, now};
use super::{PYTHON, calls, ended, remove};
use crate::harness::{Api, Cluster, Finish, assert_says, eventually};

const EACH_SECOND: &str = "schedules: [{cron: '* * * * * *', missed: all, overlap: allow}]";
/// It fires on each day of February, at 09:00 in Tokyo, which is midnight in UTC.
const DAILY: &str = "schedules: [{cron: '0 9 * 2 *', timezone: Asia/Tokyo}]
functions: {f: {handler: main.step}}
steps: [{call: f, with: {name: '${ string(run.scheduled_at) }'}}]";

/// Returns the workflow's first schedule, once its coordinator has answered.
fn listed(api: &Api, workflow: &str) -> Value {
    eventually("the coordinator's answer", || {
        let answer = Some(api.get(&format!("/v1/schedules?workflow={workflow}")))
            .filter(|it| it.status != 503)?;
        Some(answer.json(200)["schedules"][0].take()).filter(|it| it["skipped"].is_number())
    })
}

fn wait_for_a_firing(api: &Api, workflow: &str) {
    let since = now();
    eventually("a firing", || (firings(api, workflow).last() > Some(&since)).then_some(()));
}

/// Waits until the coordinator has passed two more firings over.
fn wait_for_paused_firings(api: &Api) {
    let skipped = || listed(api, "tick")["skipped_by_reason"]["paused"].as_u64().unwrap();
    let before = skipped();
    eventually("paused firings", || (skipped() >= before + 2).then_some(()));
}

/// Pauses a schedule, disturbs the cluster, and checks that the pause has left exactly one gap.
/// After the disturbance agent 1 must be up.
fn pause_holds(mut cluster: Cluster, disturb: impl FnOnce(&mut Cluster)) {
    cluster.deploy("tick", &format!("{EACH_SECOND}\nsteps: [{{value: 1}}]"), "");
    wait_for_a_firing(&cluster.agent(0), "tick");
    cluster.add_agent();
    assert_says(&cluster.levada("schedules pause tick").ends_with(0).1, &["Paused"]);
    let paused_at = now();
    assert_says(&cluster.levada("schedules pause tick").ends_with(0).1, &["already"]);
    cluster.deploy("tick", &format!("{EACH_SECOND}\nsteps: [{{value: 2}}]"), "");
    wait_for_paused_firings(&cluster.agent(1));
    disturb(&mut cluster);

    let api = cluster.agent(1);
    wait_for_paused_firings(&api);
    let schedule = listed(&api, "tick");
    assert_eq!([&schedule["paused"], &schedule["next_at"]], [&json!(true), &Value::Null]);
    assert_eq!(schedule["last"]["status"], "succeeded", "{schedule}");
    assert_eq!(api.metric("schedule_due_timestamp_seconds", &[]), 0.0);
    let resumed_at = now();
    cluster.levada("schedules resume tick").ends_with(0);
    wait_for_a_firing(&api, "tick");
    let fired = firings(&api, "tick");
    let gaps = Vec::from_iter(fired.windows(2).filter(|pair| pair[1] != pair[0] + 1));
    let [&[before, after]] = gaps[..] else { panic!("{fired:?}") };
    assert!(before <= paused_at && after > resumed_at, "{paused_at}, {resumed_at}: {fired:?}");
    assert_eq!(listed(&api, "tick")["skipped"], after - before - 1);
    let audit = cluster.levada("audit").ends_with(0).0;
    assert_eq!(["schedules pause", "schedules resume"].map(|it| audit.matches(it).count()), [1, 1]);
}

#[test]
fn a_pause_holds_through_a_redeploy_restarts_and_a_drain_and_is_not_made_up_for() {
    pause_holds(Cluster::start(1, "", ""), |cluster| {
        (cluster.controller, cluster.agents[0]) = (None, None);
        cluster.start_agent(0, "");
        wait_for_paused_firings(&cluster.agent(0));
        cluster.start_controller();
        eventually("the drain", || {
            cluster.levada("drain n0").output().unwrap().status.success().then_some(())
        });
    });
}

#[test]
fn a_pause_holds_through_a_takeover() {
    let Some((_postgres, cluster)) = Cluster::with_database(1, "") else { return };
    pause_holds(cluster, |cluster| {
        cluster.controller = None;
        cluster.start_controller();
        cluster.lose_agent(0);
    });
}

#[test]
fn a_coordinator_that_is_down_is_named_and_makes_up_for_no_pause_that_it_slept_through() {
    let mut cluster = Cluster::start(1, "", "");
    cluster.deploy("tick", &format!("{EACH_SECOND}\nsteps: [{{value: 1}}]"), "");
    cluster.deploy("plain", "steps: [{value: 1}]", "");
    assert_says(&cluster.levada("schedules pause plain").fails(1), &["has no schedules"]);
    assert_says(&cluster.levada("schedules pause none").fails(1), &["no workflow `none`"]);
    wait_for_a_firing(&cluster.agent(0), "tick");
    cluster.add_agent();
    let (token, _) = cluster.levada("token create --role read --workflow plain").ends_with(0);
    let outsider = Api::new(&cluster.agent(1).url, token.trim());
    assert_eq!(outsider.get("/v1/schedules").json(200)["schedules"], json!([]));
    outsider.get("/v1/schedules?workflow=tick").json(403);

    cluster.agents[0] = None;
    cluster.wait_for_status(0, "down");
    let (table, warning) = cluster.levada("schedules").ends_with(0);
    assert_says(&(table + &warning), &["tick", "* * * * * *", "UTC", "node n0 did not answer"]);
    assert_says(&cluster.levada("schedules backfill tick --from 1m").fails(1), &["node n0"]);
    let due = || cluster.api().metric("schedule_due_timestamp_seconds", &["tick"]);
    eventually("the controller to report the firing", || {
        (1.0..now() as f64).contains(&due()).then_some(())
    });
    assert_says(&cluster.levada("schedules pause tick").ends_with(0).1, &["warning: node n0"]);
    let paused_at = now();
    eventually("a pause to end that report", || {
        (due() == 0.0 && now() > paused_at + 2).then_some(())
    });
    let resumed_at = now();
    cluster.levada("schedules resume tick").ends_with(0);

    cluster.start_agent(0, "");
    wait_for_a_firing(&cluster.agent(0), "tick");
    let fired = firings(&cluster.agent(0), "tick");
    assert_eq!(fired.windows(2).filter(|pair| pair[1] != pair[0] + 1).count(), 1, "{fired:?}");
    assert!(!fired.iter().any(|at| (paused_at + 1..=resumed_at).contains(at)), "{fired:?}");
    assert_eq!(cluster.api().metric("schedule_due_timestamp_seconds", &[]), 0.0);
    assert!(cluster.agent(0).metric("schedule_due_timestamp_seconds", &[]) > resumed_at as f64);
}

fn day(number: u64) -> String {
    format!("2020-02-{number:02}T00:00:00Z")
}

/// Backfills ten days in overlapping ranges, and disturbs the cluster while the fourth day runs.
/// `disturb` must let that run go on, and leave agent 1 up.
fn backfill_goes_on(mut cluster: Cluster, disturb: impl FnOnce(&mut Cluster, &str)) {
    cluster.deploy("daily", DAILY, PYTHON);
    // A backfill works during a pause, which here keeps today's firing out of the way.
    cluster.levada("schedules pause daily").ends_with(0);
    cluster.add_agent();
    let (api, hold) = (cluster.agent(1), format!("hold-{}", day(4)));
    let backfill = |cluster: &Cluster, range: &str| {
        cluster.levada(&format!("schedules backfill daily --json --url {} {range}", api.url)).json()
    };
    let preview = backfill(&cluster, "--from 2020-01-01 --to 2020-02-10 --dry-run");
    assert_eq!(
        [&preview["queued"], &preview["firings"][9]["scheduled_at"]],
        [&json!(10), &json!(day(10))]
    );
    assert_eq!(listed(&api, "daily")["backfilling"], 0);

    cluster.user.write(&hold, "");
    assert_eq!(backfill(&cluster, "--from 2020-02-01T09:00:00+09:00 --to 2020-02-06")["queued"], 6);
    let names =
        |cluster: &Cluster| Vec::from_iter(calls(&cluster.user).into_iter().map(|it| it.name));
    eventually("the fourth day", || names(&cluster).contains(&day(4)).then_some(()));
    assert_eq!(backfill(&cluster, "--from 2020-02-03 --to 2020-02-10")["queued"], 6);
    let schedule = listed(&api, "daily");
    assert_eq!(
        [&schedule["backfilling"], &schedule["last"]["status"]],
        [&json!(6), &json!("running")]
    );
    disturb(&mut cluster, &hold);

    eventually("the last day", || {
        let last = listed(&api, "daily")["last"].take();
        (last["scheduled_at"] == day(10) && last["status"] == "succeeded").then_some(())
    });
    // The held call is repeated by a recovery.
    let mut called = names(&cluster);
    called.dedup();
    assert_eq!(called, Vec::from_iter((1..=10).map(day)));
    let again = backfill(&cluster, "--from 2020-02-01 --to 2020-02-10");
    assert_eq!((&again["queued"], firings(&api, "daily").len()), (&json!(0), 10));
    assert_eq!(ended(&api, again["firings"][0]["run"].as_str().unwrap())["status"], "succeeded");
    eventually("the audit log", || {
        (cluster.levada("audit").ends_with(0).0.matches("schedules backfill").count() == 2)
            .then_some(())
    });
}

#[test]
fn a_backfill_starts_each_firing_once_and_in_order_across_a_crash_and_a_drain() {
    backfill_goes_on(Cluster::start(1, "", ""), |cluster, hold| {
        cluster.agents[0] = None;
        cluster.start_agent(0, "");
        let mut drain = cluster.user.spawn(&mut cluster.levada("drain n0"));
        cluster.wait_for_status(0, "draining");
        remove(&cluster.user, hold);
        assert!(drain.wait().success());
    });
}

#[test]
fn a_backfill_goes_on_after_a_takeover() {
    let Some((_postgres, cluster)) = Cluster::with_database(1, "") else { return };
    backfill_goes_on(cluster, |cluster, hold| {
        cluster.lose_agent(0);
        remove(&cluster.user, hold);
    });
}

#[test]
fn a_backfill_is_bounded_can_be_cancelled_and_explains_a_bad_range() {
    let cluster = Cluster::start(1, "", "");
    cluster.deploy("hourly", "schedules: [{cron: '0 * * * *'}]\nsteps: [{wait: never}]", "");
    cluster.levada("schedules pause hourly").ends_with(0);
    let backfill = |options: &str| cluster.levada(&format!("schedules backfill hourly {options}"));
    for (options, status, cause) in [
        ("--from 2020-01-01", 2, "end it before 2020-02-11T16:00:00Z"),
        ("--from 2020-01-02 --to 2020-01-01", 2, "later than `to`"),
        ("--from 9000-01-01", 2, "in the future"),
        ("--from yesterday", 2, "`from` must be"),
        ("--from 1h --schedule other", 1, "has no schedule `other`"),
    ] {
        assert_says(&backfill(options).fails(status), &[cause]);
    }
    assert_eq!(backfill("--from 3h --dry-run --json").json()["warnings"], json!([]));
    let (table, summary) = backfill("--from 2020-01-01 --to 2020-02-11T15:00:00Z").ends_with(0);
    assert_says(
        &(table + &summary),
        &["2020-01-05T07:00:00Z", "1000 of 1000", "1000 of these firings may have had a run"],
    );
    let api = cluster.agent(0);
    eventually("the first run", || (listed(&api, "hourly")["backfilling"] == 999).then_some(()));
    assert_says(&backfill("--from 2021-01-01 --to 2021-01-02").fails(1), &["999 firings"]);
    assert_eq!(backfill("--cancel --json").json()["dropped"], 999);
    assert_eq!(
        (&listed(&api, "hourly")["backfilling"], firings(&api, "hourly").len()),
        (&json!(0), 1)
    );
}

#[test]
fn concurrency_skips_a_firing_that_it_refuses_and_makes_a_backfill_wait() {
    let cluster = Cluster::start(1, "", "");
    let yaml = "schedules: [{cron: '* * * * * *', overlap: allow}]
concurrency: {limit: 1, when_full: skip}
functions: {f: {handler: main.step}}
steps: [{call: f, with: {name: f}}]";
    cluster.user.write("hold-f", "");
    cluster.deploy("single", yaml, PYTHON);
    let api = cluster.agent(0);
    let refused = || listed(&api, "single")["skipped_by_reason"]["concurrency"].as_f64().unwrap();
    eventually("two refused firings", || (refused() >= 2.0).then_some(()));
    cluster.levada("schedules pause single").ends_with(0);
    eventually("the metric", || {
        (api.metric("skipped_firings_total", &["concurrency"]) == refused()).then_some(())
    });
    assert_eq!(firings(&api, "single").len(), 1);

    let time = |second| humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(second));
    cluster
        .levada(&format!("schedules backfill single --from {} --to {}", time(7), time(9)))
        .ends_with(0);
    remove(&cluster.user, "hold-f");
    eventually("the backfill", || firings(&api, "single").starts_with(&[7, 8, 9]).then_some(()));
}

#[test]
fn a_backfill_replaces_no_run() {
    let cluster = Cluster::start(1, "", "");
    let yaml = "schedules: [{cron: '0 0 1 1 *', overlap: allow}]
concurrency: {limit: 1, when_full: replace}
steps: [{sleep: 500ms}]";
    cluster.deploy("latest", yaml, "");
    let api = cluster.agent(0);
    api.post("/v1/workflows/latest/runs", &json!({})).json(202);
    cluster.levada("schedules backfill latest --from 2020-01-01 --to 2022-01-01").ends_with(0);
    let runs = |status| api.get(&format!("/v1/runs?status={status}")).json(200)["runs"].take();
    eventually("four runs", || runs("succeeded").get(3).or(runs("cancelled").get(0)).map(drop));
    assert_eq!(runs("cancelled"), json!([]));
}
