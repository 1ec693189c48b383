//! Quick runs beside work that could stall an agent's loop.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::effort::{pick, seconds};
use crate::report::{Report, Target};
use crate::rig::{Api, Dev, Levada, Load, Variant};
use crate::samples::Figure;
use crate::workload::{CHAIN10, SEEDS, START, Workload};

const QUICK: Workload = CHAIN10.of("quick");
const BETWEEN_RUNS: Duration = Duration::from_millis(10);
const BETWEEN_SCRAPES: Duration = Duration::from_secs(1);
const TARGET_MS: f64 = 50.0;

/// Prepares a cluster, and then has `Watch::during` time the quick runs beside its own work.
type Scenario = fn(&mut Watch<'_>) -> Result<()>;

const SCENARIOS: [(&str, Scenario); 6] = [
    ("nothing", nothing),
    ("80 costly expressions", costly_expressions),
    ("`fail` messages of 32 MiB", huge_failures),
    ("1 GiB on its way to a peer", large_values),
    ("100,000 runs in history", long_history),
    ("200 workflows", many_workflows),
];

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    // Every hop of a quick run crosses between the two nodes, so a pause of either shows.
    let chain = Variant::chain(QUICK.workflow, 10, true)?;
    let quick = Variant::with_durability(chain.path(), QUICK.workflow, "run")?;
    for (name, scenario) in SCENARIOS {
        levada.on_two_nodes().with_dev(&[quick.path()], |dev| {
            let mut watch = Watch { dev, agents: agents(&dev.api)?, times_ms: Vec::new() };
            scenario(&mut watch).context(name)?;
            let (mut pause, mut recoveries) = (0.0, 0.0);
            for agent in agents(&dev.api)? {
                pause = agent.metric("loop_longest_pause_seconds")?.max(pause);
                recoveries += agent.metric("recoveries_total")?;
            }
            let times = Figure::of_runs(&watch.times_ms);
            let slowest = watch.times_ms.into_iter().fold(0.0, f64::max);
            let row = report.row(
                format!("the slowest run beside {name}"),
                "ms",
                Figure { value: slowest, ..times },
            );
            row.beside("the median", times.value).target(Target::Under(TARGET_MS));
            report.row("the loop's longest pause", "ms", pause * 1e3);
            report
                .row("recoveries from a lost node", "runs", recoveries)
                .target(Target::Under(1.0));
            Ok(())
        })?;
    }
    Ok(())
}

struct Watch<'a> {
    dev: &'a Dev,
    agents: Vec<Api>,
    times_ms: Vec<f64>,
}

impl Watch<'_> {
    /// Does the work, while one thread times quick runs and another scrapes each agent's metrics.
    fn during(&mut self, work: impl FnOnce(&Dev) -> Result<()>) -> Result<()> {
        let (api, is_done) = (&self.dev.api, AtomicBool::new(false));
        Load::connect(api, QUICK)?.drive(Duration::ZERO, 30)?;
        let run_all = || {
            let (mut connection, mut times_ms) = (api.connect()?, Vec::new());
            for seed in SEEDS.cycle() {
                let began = Instant::now();
                let output =
                    connection.exchange(&api.invocation(QUICK.workflow, &QUICK.input(seed)))?;
                times_ms.push(began.elapsed().as_secs_f64() * 1e3);
                QUICK.check(seed, &output)?;
                if is_done.load(Relaxed) {
                    break;
                }
                sleep(BETWEEN_RUNS);
            }
            anyhow::Ok(times_ms)
        };
        let scrape_all = || {
            while !is_done.load(Relaxed) {
                self.agents.iter().try_for_each(|agent| agent.get("/metrics").map(drop))?;
                sleep(BETWEEN_SCRAPES);
            }
            anyhow::Ok(())
        };
        self.times_ms = scope(|scope| {
            let (runs, scrapes) = (scope.spawn(run_all), scope.spawn(scrape_all));
            let worked = work(self.dev);
            is_done.store(true, Relaxed);
            worked.and(scrapes.join().expect("it does not panic"))?;
            runs.join().expect("it does not panic")
        })?;
        Ok(())
    }
}

fn agents(api: &Api) -> Result<Vec<Api>> {
    let nodes = api.json("/v1/nodes")?;
    let agent = |node: &Value| {
        let address = node["url"].as_str().and_then(|url| url.strip_prefix("http://"));
        Ok(Api { address: address.context("a node has no URL")?.parse()?, ..api.clone() })
    };
    nodes["nodes"].as_array().context("there are no nodes")?.iter().map(agent).collect()
}

/// Deploys `start`, with other steps and under another name.
fn deploy(dev: &Dev, name: &str, steps: Value) -> Result<()> {
    let variant =
        Variant::of(START.workflow, |file| (file["name"], file["steps"]) = (name.into(), steps))?;
    dev.deploy(variant.path())
}

fn invoke(api: &Api, workflow: &str, input: &str) -> Result<Value> {
    Ok(serde_json::from_slice(&api.connect()?.exchange(&api.invocation(workflow, input))?)?)
}

fn nothing(watch: &mut Watch<'_>) -> Result<()> {
    watch.during(|_| {
        sleep(seconds(10.0));
        Ok(())
    })
}

fn costly_expressions(watch: &mut Watch<'_>) -> Result<()> {
    let (items, size) = (pick(80, 2), pick(1200, 100));
    let costly = format!(
        "${{ size(lists.range({size}).map(a, size(lists.range({size}).filter(b, b == a)))) }}"
    );
    let steps = json!([{"foreach": format!("${{ lists.range({items}) }}"), "as": "item", "steps": [{"value": costly}]}]);
    deploy(watch.dev, "costly", steps)?;
    watch.during(|dev| {
        let output = invoke(&dev.api, "costly", "{}")?;
        ensure!(output == json!(vec![size; items]), "wrong result: {output}");
        Ok(())
    })
}

fn huge_failures(watch: &mut Watch<'_>) -> Result<()> {
    deploy(watch.dev, "failing", json!([{"fail": "it was ${ input }"}]))?;
    let request = watch
        .dev
        .api
        .invocation("failing", &format!("\"{}\"", "x".repeat(pick(32 << 20, 1 << 20))));
    watch.during(|dev| {
        for _ in 0..pick(10, 1) {
            let refusal = dev.api.connect()?.exchange(&request).err().context("it did not fail")?;
            ensure!(refusal.to_string().contains("it was xxx"), "wrong failure: {refusal}");
        }
        Ok(())
    })
}

fn large_values(watch: &mut Watch<'_>) -> Result<()> {
    let pass = Workload::passing(pick(1024, 4));
    let apart = Variant::of(pass.workflow, |file| {
        let functions = &mut file["functions"];
        functions["fill"]["avoid"] = json!(["sample"]);
        (functions["fill"]["memory"], functions["sample"]["memory"]) = (json!("2Gi"), json!("2Gi"));
    })?;
    watch.dev.deploy(apart.path())?;
    watch
        .during(|dev| Load::connect(&dev.api, pass)?.drive(Duration::ZERO, pick(5, 1)).map(drop))?;
    let received = watch.agents.iter().map(|agent| agent.metric("peer_transfer_bytes_total"));
    ensure!(received.sum::<Result<f64>>()? > 0.0, "the value stayed on one node");
    Ok(())
}

fn long_history(watch: &mut Watch<'_>) -> Result<()> {
    let step = |number: u32| json!([{"id": format!("s{number}"), "value": "${ input.x + 1 }"}]);
    deploy(watch.dev, START.workflow, step(0))?;
    let filling = Workload { in_flight: 32, ..START };
    Load::connect(&watch.dev.api, filling)?.drive(Duration::ZERO, pick(100_000, 100))?;
    // A deploy asks which versions the history needs, and this listing matches none of its runs.
    watch.during(|dev| {
        for number in 1..=pick(10, 1) {
            deploy(dev, START.workflow, step(number))?;
            let failed = dev.api.json("/v1/runs?status=failed")?;
            ensure!(failed["runs"] == json!([]), "runs failed: {failed}");
            sleep(seconds(1.0));
        }
        Ok(())
    })
}

fn many_workflows(watch: &mut Watch<'_>) -> Result<()> {
    const STEPS: u64 = 10;
    for number in 0..pick(200, 3) {
        let name = format!("w{number}");
        watch.dev.deploy(Variant::chain(&name, STEPS, false)?.path())?;
        let output = invoke(&watch.dev.api, &name, &CHAIN10.input(1))?;
        ensure!(output == 1 + STEPS, "wrong result: {output}");
    }
    nothing(watch)
}
