//! Opens the data folders that commit 9d924c9 stored, and goes on with them.
//!
//! `tests/upgrade/make_fixture.py` made the archive, and has the workflows. Each of their calls
//! appends a line to a ledger, and returns a fresh nonce.

use std::collections::BTreeSet;
use std::fs::{self, File};

use levada_rig::Postgres;
use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Finish, User, eventually, own_address, repository};

/// A cluster of this build on the stored data.
struct Upgraded {
    cluster: Cluster,
    api: Api,
    manifest: Value,
    /// The ledger as it was stored.
    old_calls: Vec<Call>,
    /// Copies of one node would end each other's instances, so these tests take turns.
    _turn: File,
}

#[derive(Clone, Debug)]
struct Call {
    run: String,
    name: String,
    id: String,
    nonce: String,
}

impl Call {
    fn parse(line: &str) -> Self {
        let fields: Vec<String> = line.split(' ').map(str::to_owned).collect();
        let [run, name, id, nonce] = fields.try_into().unwrap();
        Self { run, name, id, nonce }
    }
}

fn read_ledger(user: &User) -> Vec<Call> {
    fs::read_to_string(user.path("ledger")).unwrap().lines().map(Call::parse).collect()
}

impl Upgraded {
    fn start() -> Self {
        let user = User::new();
        let archive = repository().join("tests/upgrade/9d924c9.tar.gz");
        let _turn = File::open(&archive).unwrap();
        _turn.lock().unwrap();
        user.command("tar").arg("-xzf").arg(archive).ends_with(0);
        let manifest = serde_json::from_slice(&fs::read(user.path("manifest.json")).unwrap());
        let old_calls = read_ledger(&user);
        let mut cluster = Cluster::of(user, "process", 0, "", "--history-age 3650d");
        cluster.agents.push(None);
        let api = cluster.agent(0);
        let mut upgraded = Self { cluster, api, manifest: manifest.unwrap(), old_calls, _turn };
        // A new join token tells the agent where the controller is now.
        let (join, _) = upgraded.cluster.levada("token create --role join").ends_with(0);
        upgraded.start_agent(&format!("--join {join}"));
        upgraded
    }

    /// Kills the agent first, if it is running.
    fn start_agent(&mut self, options: &str) {
        let cluster = &mut self.cluster;
        cluster.agents[0] = None;
        let mut command = cluster.agent_command(0, options);
        let agent = cluster.user.spawn(command.env("LEDGER_DIR", cluster.user.path("")));
        cluster.agents[0].insert(agent).wait_for("is at http");
        eventually("the agent", || (self.api.get("/readyz").status == 200).then_some(()));
        cluster.wait_for_status(0, "up");
    }

    /// The id of the run with this label in the manifest.
    fn id(&self, run: &str) -> &str {
        self.manifest["runs"][run].as_str().unwrap()
    }

    #[track_caller]
    fn ended(&self, run: &str, status: &str) -> Value {
        let ended = self.api.get(&format!("/v1/runs/{}?wait=true", self.id(run))).json(200);
        assert_eq!(ended["status"], status, "{run}: {ended}");
        ended
    }

    #[track_caller]
    fn output(&self, run: &str) -> Value {
        self.ended(run, "succeeded")["output"].take()
    }

    fn signal(&self, api: &Api, run: &str, name: &str, payload: &str) {
        api.post(&format!("/v1/runs/{}/signals/{name}", self.id(run)), &json!(payload)).json(202);
    }

    fn redrive(&self, run: &str) {
        self.cluster.levada("redrive --detach").arg(self.id(run)).ends_with(0);
    }

    /// The calls that this build has made for the run.
    fn new_calls(&self, run: &str) -> Vec<Call> {
        let calls = read_ledger(&self.cluster.user).split_off(self.old_calls.len());
        calls.into_iter().filter(|call| call.run == self.id(run)).collect()
    }

    /// What the run's last call of each name returned, before or after the upgrade.
    fn nonces<const N: usize>(&self, run: &str, names: [&str; N]) -> [String; N] {
        let calls = read_ledger(&self.cluster.user);
        names.map(|name| {
            let last = calls.iter().rfind(|call| call.run == self.id(run) && call.name == name);
            last.unwrap().nonce.clone()
        })
    }

    /// Checks that the run made just these calls, with the ids that the old binary gave them when
    /// it went on from the same data.
    #[track_caller]
    fn assert_recovered_with(&self, run: &str, names: &[&str]) {
        let calls = self.new_calls(run);
        assert_eq!(Vec::from_iter(calls.iter().map(|call| &call.name)), names, "{run}");
        let lines = self.manifest["later_calls"].as_array().unwrap().iter();
        let by_old_binary = lines.map(|line| Call::parse(line.as_str().unwrap()));
        let ids = by_old_binary.filter(|call| call.run == self.id(run)).map(|call| call.id);
        assert_eq!(Vec::from_iter(calls.into_iter().map(|call| call.id)), Vec::from_iter(ids));
    }

    /// Checks that the run made just these calls, each with an id that it had not used.
    #[track_caller]
    fn assert_redriven_with(&self, run: &str, names: &[&str]) {
        let calls = self.new_calls(run);
        assert_eq!(Vec::from_iter(calls.iter().map(|call| &call.name)), names, "{run}");
        for call in calls {
            assert!(self.old_calls.iter().all(|old| old.id != call.id), "{call:?} has a used id");
        }
    }
}

/// Checks that `now` has all that `stored` has. A later release may add fields.
#[track_caller]
fn assert_includes(now: &Value, stored: &Value, place: &str) {
    match (now, stored) {
        (Value::Object(_), Value::Object(fields)) => {
            for (key, field) in fields {
                assert_includes(&now[key], field, &format!("{place}.{key}"));
            }
        }
        (Value::Array(items), Value::Array(stored)) if items.len() == stored.len() => {
            for (index, (item, stored)) in items.iter().zip(stored).enumerate() {
                assert_includes(item, stored, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(now, stored, "{place}"),
    }
}

#[test]
fn ended_runs_keep_their_results_steps_logs_and_keys_through_an_upgrade() {
    let mut upgraded = Upgraded::start();
    let check = |upgraded: &Upgraded| {
        let api = &upgraded.api;
        for (path, stored) in upgraded.manifest["answers"].as_object().unwrap() {
            assert_includes(&api.get(path).json(200), stored, path);
        }
        let blob = upgraded.output("large")["$blob"].as_str().unwrap().to_owned();
        let bytes = api.get(&format!("/v1/runs/{}/blobs/{blob}", upgraded.id("large"))).body;
        let [nonce] = upgraded.nonces("large", ["large"]);
        assert!(bytes == nonce.repeat(40_000).as_bytes(), "the large output has changed");

        let repeat = |key, workflow: &str, input| {
            api.with_key(key).post(&format!("/v1/workflows/{workflow}/runs"), &input)
        };
        let id_of = |body: Vec<u8>| serde_json::from_slice::<Value>(&body).unwrap()["id"].take();
        assert_eq!(id_of(repeat("order-7", "app", json!({"n": 7})).body), upgraded.id("keyed"));
        assert_eq!(id_of(repeat("order-8", "approval", Value::Null).body), upgraded.id("waiting"));
        assert_eq!(repeat("order-7", "app", json!({"n": 8})).status, 422);
        assert!(upgraded.new_calls("keyed").is_empty());
    };
    check(&upgraded);
    // The second start reads what the first one migrated.
    upgraded.start_agent("");
    check(&upgraded);
}

#[test]
fn tokens_secrets_versions_and_schedules_go_on_after_an_upgrade() {
    let Upgraded { cluster, api, manifest, .. } = &Upgraded::start();
    let token = |name: &str| manifest["tokens"][name].as_str().unwrap();
    let with_token = |name| Api::new(&api.url, token(name));
    assert_eq!(with_token("read").get("/v1/runs").status, 200);
    assert_eq!(with_token("revoked").get("/v1/runs").status, 401);
    assert_eq!(with_token("invoke").post("/v1/workflows/pair/runs", &json!({})).status, 403);
    assert_eq!(api.post(&format!("/v1/hooks/{}", token("hook")), &json!({})).status, 202);

    let about = || with_token("invoke").output("app", &json!({}));
    assert_eq!(about(), json!({"version": 2, "word": "sesame"}));
    cluster.levada("rollback app").ends_with(0);
    assert_eq!(about(), json!({"version": 1, "word": "sesame"}));
    // Only the controller has this secret.
    let yaml = "functions: {f: {handler: main.f, secrets: [UNUSED]}}\nsteps: [{call: f}]";
    cluster.deploy("new", yaml, "import os\ndef f(): return os.environ['UNUSED']");
    assert_eq!(api.output("new", &json!({})), "never fetched by the agent");

    let stored = manifest["firings"].as_array().unwrap();
    let firings = eventually("new firings", || {
        let mut listed = api.get("/v1/runs?workflow=tick&limit=1000").json(200);
        let firings: Vec<Value> = serde_json::from_value(listed["runs"].take()).unwrap();
        (firings.len() >= stored.len() + 3).then_some(firings)
    });
    for firing in stored {
        let now = firings.iter().find(|now| now["id"] == firing["id"]);
        assert_includes(now.unwrap_or(&Value::Null), firing, "a stored firing");
    }
    let keys: BTreeSet<&str> = firings.iter().map(|run| run["key"].as_str().unwrap()).collect();
    assert_eq!(keys.len(), firings.len(), "a firing ran twice");
    let schedules = keys.iter().map(|key| key.split(':').nth(1).unwrap());
    assert_eq!(BTreeSet::from_iter(schedules).len(), 1, "the schedule's id has changed");
}

#[test]
fn unfinished_runs_end_after_an_upgrade_and_repeat_no_recorded_call() {
    let mut upgraded = Upgraded::start();

    assert_eq!(upgraded.output("in finally"), upgraded.nonces("in finally", ["work"])[0]);
    upgraded.assert_recovered_with("in finally", &["sweep", "report"]);
    assert_eq!(upgraded.ended("in finally after a failure", "failed")["error"]["step"], "work");
    upgraded.assert_recovered_with("in finally after a failure", &["sweep", "report"]);

    // Its sleep of a day ended while the agent was down.
    assert_eq!(upgraded.output("asleep"), json!(upgraded.nonces("asleep", ["before", "after"])));
    upgraded.assert_recovered_with("asleep", &["after"]);

    // Under `durability: run`, the old binary recorded no calls.
    let output = upgraded.output("in a call");
    let [one, two] = upgraded.nonces("in a call", ["one", "two"]);
    assert_eq!(output, json!(["kept input", one, two]));
    upgraded.assert_recovered_with("in a call", &["one", "two"]);

    // One run goes on at the first start, and the others from what that start migrated.
    for run in ["waiting", "waiting after a redrive"] {
        upgraded.signal(&upgraded.api.with_key("first-approval"), run, "approve", "taken");
        upgraded.signal(&upgraded.api, run, "approve", "sent");
        let output = upgraded.output(run);
        let nonces = upgraded.nonces(run, ["order", "charge", "pack", "ship"]);
        assert_eq!(output, json!({"nonces": nonces, "signals": ["taken", "sent", "queued"]}));
        upgraded.assert_recovered_with(run, &["ship", "release"]);
        upgraded.start_agent("");
    }

    upgraded.signal(&upgraded.api, "child", "answer", "sent");
    let output = upgraded.output("parent");
    let [before, after] = upgraded.nonces("parent", ["before", "after"]);
    let [ask, thank] = upgraded.nonces("child", ["ask", "thank"]);
    assert_eq!(output, json!([before, ask, "sent", thank, after]));
    upgraded.assert_recovered_with("child", &["thank"]);
    upgraded.assert_recovered_with("parent", &["after"]);
}

#[test]
fn a_redrive_after_an_upgrade_keeps_every_block_that_succeeded() {
    let upgraded = Upgraded::start();
    upgraded.redrive("batch");
    let output = upgraded.output("batch");
    let names = ["item0", "item1", "item2", "turn0", "turn1", "fallback", "rested", "last"];
    let ([large], nonces) = (upgraded.nonces("batch", ["large"]), upgraded.nonces("batch", names));
    assert_eq!(output, json!({"large": [480_000, large], "nonces": nonces, "version": 1}));
    let calls = upgraded.new_calls("batch");
    assert_eq!(Vec::from_iter(calls.iter().map(|call| &call.name)), ["last", "about"]);
    let is_known = |id| upgraded.old_calls.iter().any(|old| old.id == id);
    assert!(is_known(&*calls[0].id), "the call that failed may have had its effect");
}

#[test]
fn failed_and_cancelled_runs_can_be_redriven_after_an_upgrade() {
    let upgraded = Upgraded::start();

    // Its `catch` refunded the charge, so the `try` begins anew.
    upgraded.redrive("refunded");
    let output = upgraded.output("refunded");
    upgraded.assert_redriven_with("refunded", &["charge", "ship"]);
    assert_eq!(output, json!(upgraded.nonces("refunded", ["order", "charge", "ship"])));

    upgraded.redrive("cancelled");
    upgraded.signal(&upgraded.api, "cancelled", "answer", "sent");
    let output = upgraded.output("cancelled");
    upgraded.assert_redriven_with("cancelled", &["thank"]);
    let [ask, thank] = upgraded.nonces("cancelled", ["ask", "thank"]);
    assert_eq!(output, json!([null, ask, "sent", thank]));

    // These two ran under `durability: run`, so the old binary recorded no calls.
    upgraded.redrive("redriven");
    let output = upgraded.output("redriven");
    upgraded.assert_redriven_with("redriven", &["one", "two"]);
    let [one, two] = upgraded.nonces("redriven", ["one", "two"]);
    assert_eq!(output, json!(["kept input", one, two]));

    upgraded.redrive("guarded");
    let output = upgraded.output("guarded");
    upgraded.assert_redriven_with("guarded", &["lock", "edit", "unlock"]);
    assert_eq!(output, json!(upgraded.nonces("guarded", ["lock", "edit"])));
}

#[test]
fn an_upgraded_cluster_moves_into_a_database_and_outlives_all_its_machines() {
    let Some(postgres) = Postgres::start_at(own_address()) else { return };
    let mut upgraded = Upgraded::start();
    let cluster = &mut upgraded.cluster;
    cluster.controller = None;
    cluster.controller_options = format!("--database {}", postgres.url());
    cluster.start_controller();
    eventually("the journal to move in", || {
        cluster.levada("nodes").ends_with(0).0.contains("has all runs").then_some(())
    });

    let (_controller, controller) = cluster.add_controller(2);
    let (join, _) = cluster.levada("token create --role join").ends_with(0);
    cluster.levada("login").arg(&controller.url).ends_with(0);
    cluster.controller = None;
    fs::remove_dir_all(cluster.user.path("controller")).unwrap();
    cluster.lose_agent(0);
    let mut command = cluster.agent_command(1, &format!("--join {join}"));
    let mut agent = cluster.user.spawn(command.env("LEDGER_DIR", cluster.user.path("")));
    agent.wait_for("is at http");
    cluster.user.levada("drain n0 --remove").ends_with(0);
    upgraded.api = cluster.agent(1);
    let api = &upgraded.api;
    eventually("the takeover", || (api.metric("runs_taken_over_total", &[]) > 0.0).then_some(()));

    let again = api.with_key("order-7").post("/v1/workflows/app/runs", &json!({"n": 7}));
    assert_eq!(serde_json::from_slice::<Value>(&again.body).unwrap()["id"], upgraded.id("keyed"));
    let blob = upgraded.output("large")["$blob"].as_str().unwrap().to_owned();
    let bytes = api.get(&format!("/v1/runs/{}/blobs/{blob}", upgraded.id("large"))).body;
    assert!(bytes == upgraded.nonces("large", ["large"])[0].repeat(40_000).as_bytes());

    upgraded.signal(&api.with_key("first-approval"), "waiting", "approve", "taken");
    upgraded.signal(api, "waiting", "approve", "sent");
    let output = upgraded.output("waiting");
    let nonces = upgraded.nonces("waiting", ["order", "charge", "pack", "ship"]);
    assert_eq!(output, json!({"nonces": nonces, "signals": ["taken", "sent", "queued"]}));
    upgraded.assert_recovered_with("waiting", &["ship", "release"]);

    upgraded.signal(api, "child", "answer", "sent");
    assert_eq!(upgraded.output("parent")[2], "sent");
    upgraded.assert_recovered_with("child", &["thank"]);
    upgraded.assert_recovered_with("parent", &["after"]);

    upgraded.cluster.user.levada("redrive --detach").arg(upgraded.id("batch")).ends_with(0);
    assert_eq!(upgraded.output("batch")["large"][1], upgraded.nonces("batch", ["large"])[0]);
    let calls = upgraded.new_calls("batch");
    assert_eq!(Vec::from_iter(calls.iter().map(|call| &call.name)), ["last", "about"]);
}
