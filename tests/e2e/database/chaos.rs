//! Two controllers, three agents and a database with a standby, under load and struck at random.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use levada_rig::Postgres;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{calls, deploy_order, ended};
use crate::harness::{
    Api, Cluster, Daemon, Finish, TOKEN, eventually, has_program, isolated, under_load,
};

/// The last bytes of the daemons' addresses.
const CONTROLLERS: [u32; 2] = [1, 2];
const AGENTS: [u32; 3] = [10, 11, 12];
/// Each daemon has this plus its address's last byte as its group, by which the firewall knows it.
const FIRST_GROUP: u32 = 7000;

const TICK: &str = "
schedules: [{cron: '* * * * * *', missed: all, overlap: allow}]
defaults: {retry: {attempts: 50, backoff: 1ms, max_backoff: 10ms, errors: [crashed]}, max_instances: 1}
functions: {tick: {handler: main.tick}}
steps: [{call: tick, with: {run: '${ run.id }', at: '${ run.scheduled_at }'}}]";

const TICK_PYTHON: &str = "
import datetime
def tick(run, at: datetime.datetime):
    with open('../firings', 'a') as firings: firings.write(f'{at.timestamp():.0f} {run}\\n')
";

struct Machines {
    daemons: BTreeMap<u32, Daemon>,
    /// The name of each agent, and of each daemon's data folder.
    names: BTreeMap<u32, String>,
    /// The join tokens, for agents and for controllers.
    tokens: [String; 2],
    cluster: Cluster,
    primary: Postgres,
    standby: Postgres,
}

impl Machines {
    fn start() -> Option<Self> {
        let servers: [SocketAddr; 2] = [3, 4].map(|host| ([127, 0, 0, host], 5432).into());
        let primary = Postgres::start_at(servers[0])?;
        let standby = primary.start_standby(servers[1]);
        primary.wait_for_standbys();
        standby.wait_for_standbys();
        let options = format!("--database {}", Postgres::url_of(&servers));
        let mut cluster = Cluster::start(0, &options, "");
        let second = cluster.add_controller(2);
        cluster.levada("login").arg(cluster.api().url).ends_with(0);
        let tokens = ["join", "controller"].map(|role| {
            cluster.levada(&format!("token create --ttl 1d --role {role}")).ends_with(0).0
        });
        drop((second, cluster.controller.take()));
        let names = [(1, "controller"), (2, "controller2"), (10, "a"), (11, "b"), (12, "c")];
        let names = names.map(|(host, name)| (host, name.to_owned())).into();
        let mut machines = Self { daemons: [].into(), names, tokens, cluster, primary, standby };
        CONTROLLERS.into_iter().chain(AGENTS).for_each(|host| machines.boot(host));
        Some(machines)
    }

    fn address(&self, host: u32) -> String {
        format!("{}.{host}:7400", self.cluster.network)
    }

    fn api(&self, host: u32) -> Api {
        Api::new(&format!("http://{}", self.address(host)), TOKEN)
    }

    /// Starts the daemon, and returns when it is ready.
    fn boot(&mut self, host: u32) {
        let (name, address, user) = (&self.names[&host], self.address(host), &self.cluster.user);
        let role = match AGENTS.contains(&host) {
            true => format!("agent --name {name} --runtime process --join {}", self.tokens[0]),
            false => format!("controller --join {}", self.tokens[1]),
        };
        let mut command = user.levada(&format!("{role} --data-dir {name} --listen {address}"));
        let mut daemon = user.spawn(command.gid(FIRST_GROUP + host));
        daemon.wait_for("is at http");
        self.daemons.insert(host, daemon);
    }

    /// Kills the daemon, deletes its data folder, and starts a new one in its place.
    fn replace(&mut self, host: u32, name: String, pause: Duration) {
        self.daemons.remove(&host);
        let former = self.names.insert(host, name).unwrap();
        eventually("its folder to go", || fs::remove_dir_all(self.cluster.user.path(&former)).ok());
        sleep(pause);
        let succeeds = |arguments: &str| {
            self.cluster.user.levada(arguments).output().unwrap().status.success().then_some(())
        };
        if AGENTS.contains(&host) {
            eventually("its removal", || succeeds(&format!("drain {former} --remove")));
        } else {
            let began = Instant::now();
            self.cluster.user.workflow("probe", &format!("steps: [{{value: {former}}}]"), "");
            eventually("a deploy", || succeeds("deploy probe"));
            println!("  a deploy worked {:?} after the loss", began.elapsed() + pause);
        }
        self.boot(host);
    }

    /// Drops all that the daemon sends to the database, or to anyone, for a while.
    fn cut(&self, host: u32, only_database: bool, pause: Duration) {
        let port = if only_database { "tcp dport 5432" } else { "" };
        nft(&format!("add rule ip cuts output meta skgid {} {port} drop", FIRST_GROUP + host));
        sleep(pause);
        nft("flush chain ip cuts output");
    }

    fn fail_over(&mut self, pause: Duration) {
        self.primary.crash();
        sleep(pause);
        self.standby.promote();
        let standby = self.standby.start_standby(self.primary.address);
        self.primary = std::mem::replace(&mut self.standby, standby);
    }

    /// Deals one blow, and mends what it broke. The next may come before the cluster has recovered.
    fn strike(&mut self, number: u64, kind: u64, rng: &mut Rng) {
        let pause = Duration::from_millis(rng.choice([0, 300, 2000, 7000]).unwrap());
        let (agent, controller) = (rng.choice(AGENTS).unwrap(), rng.choice(CONTROLLERS).unwrap());
        let any = if rng.u32(..3) == 0 { controller } else { agent };
        println!(
            "fault {number}: kind {kind}, agent {agent}, controller {controller}, either {any}, {pause:?}"
        );
        match kind {
            0 => self.replace(agent, format!("agent-{number}"), pause),
            1 => self.replace(controller, format!("controller-{number}"), pause),
            2 => {
                self.daemons.remove(&any);
                sleep(pause);
                self.boot(any);
            }
            3 => {
                self.daemons[&any].signal(Signal::STOP);
                sleep(pause);
                self.daemons[&any].signal(Signal::CONT);
            }
            4 => self.cut(any, rng.bool(), pause),
            5 => {
                self.primary.crash();
                sleep(pause);
                self.primary.restart();
            }
            _ => self.fail_over(pause),
        }
    }
}

/// How many kinds of blow `Machines::strike` has.
const KINDS: u64 = 7;

fn nft(rule: &str) {
    Command::new("nft").arg(rule).ends_with(0);
}

/// Sends a request with a key to one agent after another, until one accepts it.
fn post_anywhere(agents: &[Api], key: &str, path: &str, body: &Value) -> Value {
    let mut attempts = 0;
    let answer = eventually(path, || {
        attempts += 1;
        let api = fastrand::choice(agents).unwrap().with_key(key);
        let answer = api.try_send("POST", path, "application/json", body.to_string().as_bytes());
        answer.ok().filter(|answer| answer.status != 503)
    });
    answer.json(match answer.status {
        200 => 200,
        // A signal whose answer was lost has let its run end. The run's output shows that it came.
        409 if attempts > 1 && path.contains("/signals/") => 409,
        _ => 202,
    })
}

/// `FAULTS=500` gives the full round, and `SEED` the same blows again.
#[test]
fn no_run_key_or_firing_is_lost_or_doubled_whatever_machine_is_lost() {
    if has_program("nft") {
        isolated(run_through_chaos);
    }
}

fn run_through_chaos() {
    let number = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (faults, seed) = (number("FAULTS", KINDS), number("SEED", fastrand::u64(..)));
    println!("SEED={seed}");
    let Some(mut machines) = Machines::start() else { return };
    nft("add table ip cuts; add chain ip cuts output { type filter hook output priority 0; }");
    deploy_order(&machines.cluster);
    machines.cluster.deploy("tick", TICK, TICK_PYTHON);

    let agents = AGENTS.map(|host| machines.api(host));
    let (inputs, acknowledged) = (AtomicU64::new(1), Mutex::new(BTreeMap::new()));
    let start = |number: u64| {
        let path = "/v1/workflows/order/runs";
        let run = post_anywhere(&agents, &number.to_string(), path, &json!(number));
        run["id"].as_str().unwrap().to_owned()
    };
    let client = |_| {
        let number = inputs.fetch_add(1, Ordering::Relaxed);
        let id = start(number);
        sleep(Duration::from_millis(fastrand::u64(..1500)));
        post_anywhere(&agents, "go", &format!("/v1/runs/{id}/signals/go"), &json!(number));
        acknowledged.lock().unwrap().insert(number, id);
    };
    under_load(4, client, || {
        let (mut rng, mut kinds) = (Rng::with_seed(seed), Vec::new());
        for fault in 0..faults {
            if kinds.is_empty() {
                kinds.extend(0..KINDS);
                rng.shuffle(&mut kinds);
            }
            sleep(Duration::from_millis(rng.u64(200..2500)));
            machines.strike(fault, kinds.pop().unwrap(), &mut rng);
        }
    });

    let (acknowledged, user) = (acknowledged.into_inner().unwrap(), &machines.cluster.user);
    for (&number, id) in &acknowledged {
        let run = ended(&agents[number as usize % agents.len()], id);
        let calls = calls(user, number);
        assert!(calls.iter().all(|[_, run, _]| run == id), "a key ran twice: {calls:?}");
        // `read` begins only once `draw` is on record.
        for [name, _, nonce] in calls.iter().skip_while(|[name, ..]| name == "draw") {
            assert_eq!(name, "read", "a recorded call ran again: {calls:?}");
            assert_eq!(run["output"], json!([number, number * 2, nonce]), "{run}");
        }
        assert_eq!(run["status"], "succeeded", "{run}");
        assert_eq!(start(number), *id);
    }
    let count = "select count(*) from levada.runs where workflow = 'double'";
    assert_eq!(machines.primary.query(count), acknowledged.len().to_string(), "children");
    assert!(acknowledged.len() as u64 > faults);
    let firings = check_firings(&machines);
    println!("{} runs and {firings} firings came through {faults} faults", acknowledged.len());
}

/// Checks that each second until now has started one run, and returns their number.
fn check_firings(machines: &Machines) -> usize {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let runs_by_second = || {
        let mut runs = BTreeMap::<u64, BTreeSet<String>>::new();
        for line in fs::read_to_string(machines.cluster.user.path("firings")).unwrap().lines() {
            let (second, run) = line.split_once(' ').unwrap();
            runs.entry(second.parse().unwrap()).or_default().insert(run.to_owned());
        }
        runs
    };
    let runs = eventually("every firing", || {
        let runs = runs_by_second();
        (*runs.keys().next()?..=now).all(|second| runs.contains_key(&second)).then_some(runs)
    });
    assert_eq!(runs.iter().find(|(_, runs)| runs.len() > 1), None, "a firing started two runs");
    runs.len()
}
