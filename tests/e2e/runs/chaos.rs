//! Real processes under load, killed and cut off from each other at random.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Finish, eventually, has_program, isolated, under_load};

const AGENTS: usize = 3;
const WORKFLOWS: [&str; 2] = ["run", "step"];

/// Every reader of `draw` hands on the nonce that it saw.
const YAML: &str = "
defaults: {retry: {attempts: 50, backoff: 1ms, max_backoff: 10ms, errors: [crashed]}, max_instances: 2}
functions: {draw: {handler: main.draw}, left: {handler: main.read}, right: {handler: main.read}}
steps:
  - {call: draw, with: {n: '${ input }'}}
  - parallel:
      - {id: items, foreach: [1, 2, 3], as: k, steps: [{call: left, with: {drawn: '${ draw }', k: '${ k }'}}]}
      - {call: right, with: {drawn: '${ draw }', k: 4}}
output: ${ items + [right] }";

const PYTHON: &str = "
import os, time
def draw(n): return {'n': n, 'data': os.urandom(8) * (40_000 if n % 5 == 0 else 1)}
def read(drawn, k):
    time.sleep(0.01)
    return [drawn['n'] * k, drawn['data'][-8:].hex()]
";

/// By input: the run, and its output if that was acknowledged too.
type Acknowledged = BTreeMap<u64, (String, Option<Value>)>;

/// `KILLS=200` gives the full round, and `SEED` the same blows again.
#[test]
fn no_acknowledged_run_is_lost_or_wrong_whatever_is_killed_or_cut() {
    if has_program("nft") {
        isolated(run_through_chaos);
    }
}

fn run_through_chaos() {
    let number = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (kills, seed) = (number("KILLS", 20), number("SEED", fastrand::u64(..)));
    println!("SEED={seed}");
    let mut cluster = Cluster::start(AGENTS, "", "");
    for durability in WORKFLOWS {
        cluster.deploy(durability, &format!("durability: {durability}{YAML}"), PYTHON);
    }
    let agents: Vec<Api> = (0..AGENTS).map(|agent| cluster.agent(agent)).collect();
    let (inputs, acknowledged) = (AtomicU64::new(1), Mutex::new(Acknowledged::new()));
    let client = |_| {
        let n = inputs.fetch_add(1, Ordering::Relaxed);
        let answer = submit(&agents, n);
        acknowledged.lock().unwrap().extend(answer.map(|answer| (n, answer)));
        sleep(Duration::from_millis(100));
    };
    let cuts =
        under_load(4, client, || strike(&mut cluster, kills, fastrand::Rng::with_seed(seed)));

    let acknowledged = acknowledged.into_inner().unwrap();
    for (n, (id, said)) in &acknowledged {
        let run = eventually("its home", || {
            let answer = agents[*n as usize % AGENTS]
                .try_send("GET", &format!("/v1/runs/{id}?wait=true"), "", b"")
                .ok()?;
            (answer.status != 503).then(|| answer.json(200))
        });
        let nonce = &run["output"][0][1];
        assert_eq!(
            run["output"],
            Value::from_iter((1..=4).map(|k| json!([n * k, nonce]))),
            "{run}"
        );
        assert!(
            said.as_ref().is_none_or(|said| *said == run["output"]),
            "the result of {id} changed"
        );
        if has_key(*n) {
            let page = agents[0].get(&format!("/v1/runs?key={n}")).json(200);
            assert_eq!(page["runs"].as_array().unwrap().len(), 1, "{page}");
        }
    }
    let held =
        || ["engine_entries", "store_bytes", "active_calls"].map(|name| agents[0].total(name, &[]));
    eventually("nothing to be held", || (held() == [0.0; 3]).then_some(()));
    println!(
        "{} runs were acknowledged, through {kills} kills and {cuts} cut links",
        acknowledged.len()
    );
    assert!(acknowledged.len() as u64 > kills);
}

fn has_key(n: u64) -> bool {
    n.is_multiple_of(7)
}

/// With a key it tries every agent in turn.
fn submit(agents: &[Api], n: u64) -> Option<(String, Option<Value>)> {
    let wait = ["false", "200ms", "5s"][(n / 2 % 3) as usize];
    let path = format!("/v1/workflows/{}/runs?wait={wait}", WORKFLOWS[n as usize % 2]);
    let mut tries = agents.iter().cycle().skip(fastrand::usize(..AGENTS)).take(if has_key(n) {
        AGENTS
    } else {
        1
    });
    tries.find_map(|api| {
        let api = if has_key(n) { api.with_key(&n.to_string()) } else { api.clone() };
        let answer = api
            .try_send("POST", &path, "", n.to_string().as_bytes())
            .ok()
            .filter(|answer| answer.status != 503)?;
        let run = answer.json(if answer.status == 200 { 200 } else { 202 });
        Some((
            run["id"].as_str().unwrap().to_owned(),
            (answer.status == 200).then(|| run["output"].clone()),
        ))
    })
}

/// Leaves all whole again. Gives the number of links that it cut.
fn strike(cluster: &mut Cluster, kills: u64, mut rng: fastrand::Rng) -> u64 {
    let nft = |rule: &str| _ = Command::new("nft").arg(rule).ends_with(0);
    nft("add table ip cuts; add chain ip cuts input { type filter hook input priority 0; }");
    let (mut killed, mut cuts) = (0, 0);
    while killed < kills {
        sleep(Duration::from_millis(rng.u64(100..900)));
        let (agent, down) =
            (rng.usize(..AGENTS), Duration::from_millis(rng.choice([0, 0, 0, 300, 4000]).unwrap()));
        match rng.u32(..12) {
            0..5 => {
                cluster.agents[agent] = None;
                sleep(down);
                let mut again = cluster.user.spawn(&mut cluster.agent_command(agent, ""));
                // Sometimes the next blow comes while it is starting.
                if rng.u32(..4) > 0 {
                    again.wait_for("is at http");
                }
                cluster.agents[agent] = Some(again);
            }
            5 => {
                cluster.controller = None;
                sleep(down);
                cluster.start_controller();
            }
            6..9 => {
                let instance = rng.choice(cluster.user.pids_of("/sdk/")).and_then(Pid::from_raw);
                if instance.is_none_or(|pid| kill_process(pid, Signal::KILL).is_err()) {
                    continue;
                }
            }
            9 | 10 => {
                let [from, to] = [agent, (agent + rng.usize(1..AGENTS)) % AGENTS]
                    .map(|n| format!("{}.{}", cluster.network, n + 10));
                nft(&format!(
                    "add rule ip cuts input ip saddr {from} ip daddr {to} ip protocol udp drop"
                ));
                cuts += 1;
                sleep(down);
                continue;
            }
            _ => {
                nft("flush chain ip cuts input");
                continue;
            }
        }
        killed += 1;
    }
    nft("flush chain ip cuts input");
    for agent in 0..AGENTS {
        let has_all = || {
            let page = cluster.agent(agent).try_send("GET", "/v1/runs", "", b"").ok()?.json(200);
            (page["missing_nodes"] == json!([])).then_some(())
        };
        eventually("all to be connected", has_all);
    }
    cuts
}
