//! Several teams on one cluster, and the record of what each has changed.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Finish, assert_says, eventually};

const PYTHON: &str = "import os\ndef f(name): return os.environ[name][::-1]";

fn with_secret(name: &str) -> String {
    format!(
        "functions: {{f: {{handler: main.f, secrets: [{name}]}}}}\nsteps: [{{call: f, with: {{name: {name}}}}}]"
    )
}

struct Team<'a> {
    cluster: &'a Cluster,
    token: String,
}

impl<'a> Team<'a> {
    fn new(cluster: &'a Cluster, name: &str) -> Self {
        let create = format!("token create --role deploy --name {name}-team --workflow {name}-*");
        Self { cluster, token: cluster.levada(&create).ends_with(0).0.trim().to_owned() }
    }

    fn levada(&self, arguments: &str) -> Command {
        let mut command = self.cluster.levada(arguments);
        command.env("LEVADA_TOKEN", &self.token);
        command
    }

    fn api(&self) -> Api {
        Api::new(&self.cluster.agent(0).url, &self.token)
    }

    fn deploy(&self, name: &str, yaml: &str) -> Command {
        self.cluster.user.workflow(name, yaml, PYTHON);
        self.levada(&format!("deploy {name}"))
    }
}

fn set_secret(api: &Api, name: &str, value: &str) -> u16 {
    api.send("PUT", &format!("/v1/secrets/{name}"), "text/plain", value.as_bytes()).status
}

fn column(list: &Value, key: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|row| row[key].as_str().unwrap_or("-").to_owned()).collect()
}

#[test]
fn a_team_reaches_only_its_own_secrets_and_children() {
    let cluster = Cluster::start(1, "", "");
    let (data, shop, admin) =
        (Team::new(&cluster, "data"), Team::new(&cluster, "shop"), cluster.api());
    assert_eq!(set_secret(&shop.api(), "CARDS", "1234"), 204);
    assert_eq!(set_secret(&admin, "ROOT", "root"), 204);
    assert_eq!(set_secret(&admin, "SHARED?workflow=*", "shared"), 204);
    // An admin who replaces a value does not give it to a team unawares, or widen who may have it.
    assert_eq!(set_secret(&admin, "CARDS", "0000"), 409);
    assert_eq!(set_secret(&admin, "CARDS?workflow=shop-*", "0000"), 204);
    assert_eq!(set_secret(&admin, "CARDS", "5678"), 204);
    shop.deploy("shop-pay", &with_secret("CARDS")).ends_with(0);
    assert_eq!(shop.api().output("shop-pay", &json!({})), "8765");

    for name in [
        "CARDS",
        "ROOT",
        "SHARED",
        "CARDS?workflow=data-*",
        "NEW?workflow=*",
        "NEW?workflow=shop-x",
    ] {
        assert_eq!(set_secret(&data.api(), name, "mine"), 403, "{name}");
    }
    for (yaml, why) in [
        (with_secret("CARDS"), "CARDS is not for the workflow `data-etl`"),
        (with_secret("ROOT"), "no secret ROOT is set for `data-etl`"),
        (with_secret("LATER"), "no secret LATER is set"),
        ("steps: [{try: [{workflow: shop-pay}], catch: []}]".into(), "starts `shop-pay`"),
    ] {
        assert_says(&data.deploy("data-etl", &yaml).fails(1), &[why]);
    }
    data.deploy("shop-pay", "steps: []").fails(1);
    data.deploy("data-etl", &with_secret("SHARED")).ends_with(0);
    data.deploy("data-all", "steps: [{workflow: data-etl}]").ends_with(0);
    assert_eq!(data.api().output("data-all", &json!({})), "derahs");

    // A secret that is taken from a workflow is gone from its next call, and from a rollback.
    assert_eq!(set_secret(&admin, "SHARED?workflow=shop-*", "shop's"), 204);
    assert_says(&data.api().error("data-etl", &json!({})).to_string(), &["SHARED is not for"]);
    data.deploy("data-etl", "steps: []").ends_with(0);
    assert_says(&data.levada("rollback data-etl").fails(1), &["SHARED is not for"]);
}

#[test]
fn lists_and_metrics_leave_out_other_teams() {
    let cluster = Cluster::start(2, "", "");
    let teams = ["data", "shop"].map(|name| (name, Team::new(&cluster, name)));
    for (name, team) in &teams {
        assert_eq!(set_secret(&team.api(), &format!("{name}_key"), "value"), 204);
        team.deploy(&format!("{name}-app"), "steps: [{value: 1}]").ends_with(0);
        (0..2).for_each(|node| _ = cluster.agent(node).output(&format!("{name}-app"), &json!({})));
    }
    let (scraper, _) = cluster.levada("token create --role metrics --workflow data-*").ends_with(0);
    let (data, scraper) = (teams[0].1.api(), Api::new(&cluster.agent(0).url, scraper.trim()));
    let lists =
        ["workflows", "runs", "secrets", "audit"].map(|list| data.get(&format!("/v1/{list}")));
    for answer in lists.into_iter().chain([scraper.get("/metrics")]) {
        let text = String::from_utf8(answer.body).unwrap();
        assert!(text.contains("data") && !text.contains("shop"), "{text}");
    }
    assert_eq!(column(&data.get("/v1/runs").json(200)["runs"], "workflow"), ["data-app"; 2]);
    assert_eq!(data.get("/v1/runs?workflow=shop-app").json(200)["runs"], json!([]));
}

#[test]
fn the_audit_log_says_who_changed_what_also_while_the_controller_was_away() {
    let mut cluster = Cluster::start(2, "", "");
    let data = Team::new(&cluster, "data");
    set_secret(&data.api(), "KEY", "never-shown");
    for steps in ["[{sleep: 1h}]", "[]", "[]"] {
        data.deploy("data-app", &format!("steps: {steps}")).ends_with(0);
    }
    data.levada("rollback data-app").ends_with(0);
    data.levada("secret delete KEY").fails(1);
    cluster.levada("drain n1").ends_with(0);
    let api = data.api();
    let run = api.post("/v1/workflows/data-app/runs", &json!({})).json(202)["id"].take();
    let path = format!("/v1/runs/{}", run.as_str().unwrap());

    cluster.controller = None;
    api.post(&format!("{path}/cancel"), &json!({})).json(200);
    api.post(&format!("{path}/redrive"), &json!({})).json(202);
    cluster.agents[0] = None;
    cluster.start_controller();
    cluster.start_agent(0, "");
    let entries = eventually("the agent's entries", || {
        Some(cluster.levada("audit --json").json()["entries"].take())
            .filter(|it| it[0]["target"] == run)
    });
    let mut changes =
        Vec::from_iter(column(&entries, "action").into_iter().zip(column(&entries, "token_name")));
    // Before these came the tokens with which the agents joined.
    changes.truncate(8);
    let changes =
        Vec::from_iter(changes.iter().rev().map(|(action, name)| format!("{name}: {action}")));
    let expected = "-: token create, data-team: secret set, data-team: deploy, data-team: deploy, \
        data-team: rollback, -: drain, data-team: cancel, data-team: redrive";
    assert_eq!(changes.join(", "), expected);
    let (table, _) = cluster.levada("audit --since 1h").ends_with(0);
    assert_says(&table, &["KEY for data-*", "(data-team): deploy for data-*"]);
    assert!(!table.contains("never-shown"));
    assert_eq!(cluster.levada("audit --since 1ms --json").json()["entries"], json!([]));
}
