use std::fs::{self, File};

use serde_json::{Value, json};

use super::shop;
use crate::harness::{
    Api, Cluster, Finish, Front, assert_says, eventually, has_program, repository, under_load,
};

#[test]
fn promtool_accepts_what_is_shipped_and_every_panel_has_data() {
    if !has_program("promtool") {
        return;
    }
    let cluster = shop("");
    let (user, api) = (&cluster.user, cluster.agent(0));
    cluster.deploy("yearly", "schedules: [{cron: '@yearly'}]\nsteps: [{value: 1}]", "");
    let _prometheus = cluster.start_prometheus();
    user.command("promtool").args(["check", "config", "prometheus/prometheus.yml"]).ends_with(0);
    user.command("promtool")
        .args(["test", "rules", "prometheus/levada-alerts.test.yml"])
        .ends_with(0);

    let dashboard = fs::read(repository().join("deploy/grafana/dashboards/levada.json")).unwrap();
    let dashboard: Value = serde_json::from_slice(&dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = Vec::from_iter(panels.filter_map(|panel| panel["targets"].as_array()).flatten());
    assert!(targets.len() >= 15);
    let prometheus = Api::new(&format!("http://{}.2:9090/api/v1", cluster.network), "");
    let has_data = |query: &str| {
        let query = query.replace("$workflow", "shop").replace("$__rate_interval", "1m");
        let form = format!(
            "query={}",
            String::from_iter(query.bytes().map(|byte| format!("%{byte:02x}")))
        );
        let media_type = "application/x-www-form-urlencoded";
        let answer = prometheus.try_send("POST", "/query", media_type, form.as_bytes()).ok()?;
        let result =
            Some(answer).filter(|answer| answer.status != 503)?.json(200)["data"]["result"].take();
        result.as_array()?.iter().any(|series| series["value"][1] != "NaN").then_some(())
    };
    under_load(
        2,
        |_| _ = api.output("shop", &json!({})),
        || {
            for query in targets.iter().map(|target| target["expr"].as_str().unwrap()) {
                eventually(query, || has_data(query));
            }
        },
    );
    eventually("the alerts' own label", || has_data(r#"up{job="levada", levada_node="n0"} == 1"#));

    let manual = fs::read_to_string(repository().join("docs/metrics.md")).unwrap();
    let mut all = String::new();
    for daemon in api.agents().into_iter().chain([cluster.api()]) {
        let text = String::from_utf8(daemon.get("/metrics").body).unwrap();
        user.write("metrics", &text);
        user.command("promtool")
            .args(["check", "metrics"])
            .stdin(File::open(user.path("metrics")).unwrap())
            .ends_with(0);
        all += &text;
    }
    for name in
        all.lines().filter_map(|line| line.strip_prefix("# TYPE levada_")?.split(' ').next())
    {
        assert_says(&manual, &[&format!("`{name}`")]);
    }
    let rules = fs::read_to_string(user.path("prometheus/levada-alerts.yml")).unwrap();
    let words = rules.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    words
        .filter(|word| word.starts_with("levada_") && *word != "levada_node")
        .for_each(|name| assert_says(&all, &[name]));
}

#[test]
fn the_controller_reads_a_prometheus_that_has_a_token_and_a_private_authority() {
    if !has_program("prometheus") {
        return;
    }
    let mut cluster = Cluster::start(1, "", "");
    let _prometheus = cluster.start_prometheus();
    let front = Front::start(&cluster.user, &format!("http://{}.2:9090", cluster.network));
    cluster.user.write("token", "stale\n");
    cluster.controller = None;
    cluster.controller_options = format!(
        "--prometheus https://{} --prometheus-token-file token --prometheus-ca front.crt",
        front.address
    );
    cluster.start_controller();
    cluster.controller.as_mut().unwrap().wait_for("401 Unauthorized");
    cluster.user.write("token", "granted\r\n");
    cluster.controller.as_mut().unwrap().wait_for("measurements are back");
}

#[test]
fn prometheus_alerts_on_a_failed_a_refused_and_a_missing_run_but_not_during_a_pause() {
    if !has_program("prometheus") {
        return;
    }
    let mut cluster = Cluster::start(1, "", "--max-runs 10");
    let scheduled = |step| format!("schedules: [{{cron: '* * * * * *'}}]\nsteps: [{step}]");
    cluster.deploy("broken", &scheduled("{fail: on purpose}"), "");
    cluster.deploy("paused", &scheduled("{value: 1}"), "");
    cluster.deploy("manual", "steps: [{fail: on purpose}]", "");
    cluster.deploy(
        "slow",
        "functions: {f: {handler: main.f}}\nsteps: [{call: f}]",
        "import time\ndef f(): time.sleep(600)",
    );
    cluster.levada("schedules pause paused").ends_with(0);
    let api = cluster.agent(0);
    api.error("manual", &json!({}));
    let _prometheus = cluster.start_prometheus();

    let prometheus = Api::new(&format!("http://{}.2:9090/api/v1", cluster.network), "");
    let get = |path: &str| {
        let answer = prometheus.try_send("GET", path, "text/plain", b"").ok()?;
        Some(Some(answer).filter(|answer| answer.status == 200)?.json(200)["data"].take())
    };
    let rules =
        eventually("the rules", || Some(get("/rules")?["groups"][0]["rules"].as_array()?.clone()));
    // Evaluates an alert's own expression, and waits until it gives just this value of a label.
    let wait_for = |alert: &str, label: &str, value: &str| {
        let rule = rules.iter().find(|rule| rule["name"] == alert).unwrap();
        // No test should wait five minutes for a run.
        let query = rule["query"].as_str().unwrap().replace("> 300", "> 3");
        let query = String::from_iter(query.bytes().map(|byte| format!("%{byte:02x}")));
        eventually(alert, || {
            let series = get(&format!("/query?query={query}"))?["result"].take();
            series.as_array()?.iter().map(|it| &it["metric"][label]).eq([value]).then_some(())
        });
    };
    wait_for("LevadaScheduledRunFailed", "workflow", "broken");

    let refusal = (0..20)
        .map(|_| api.post("/v1/workflows/slow/runs", &json!({})).status)
        .find(|it| *it != 202);
    assert_eq!((refusal, api.metric("refused_runs_total", &[])), (Some(429), 1.0));
    wait_for("LevadaRunsRefused", "status", "429");

    cluster.agents[0] = None;
    wait_for("LevadaScheduledRunLate", "workflow", "broken");
}
