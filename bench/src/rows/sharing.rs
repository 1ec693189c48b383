//! Workflows that share a node: how many calls fit, and what a batch does to a quick run.

use std::collections::BTreeMap;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::effort::{pick, seconds};
use crate::report::{Report, Target};
use crate::rig::{Api, Levada, Load, Variant};
use crate::samples::Figure;
use crate::workload::{START, Workload};

/// The workflows of the mix, each with how long its function waits.
const MIX: [(&str, f64); 2] = [("short", 0.05), ("long", 0.2)];
const IN_FLIGHT: usize = 24;

fn modest(name: &str, wait_seconds: f64, edit: impl FnOnce(&mut Value)) -> Result<Variant> {
    Variant::of("modest", |file| {
        file["name"] = name.into();
        file["functions"]["work"]["env"] = json!({"WAIT_SECONDS": wait_seconds.to_string()});
        edit(file);
    })
}

pub fn density(levada: &Levada, report: &mut Report) -> Result<()> {
    let folders = MIX.map(|(name, wait_seconds)| modest(name, wait_seconds, |_| {}));
    let folders = folders.into_iter().collect::<Result<Vec<_>>>()?;
    let paths = Vec::from_iter(folders.iter().map(Variant::path));
    let mut rounds = [Vec::new(), Vec::new()];
    for _ in 0..pick(3, 1) {
        let configs = ["memory = '2Gi'", "memory = '2Gi'\nreclaim_after = 0"];
        for (config, rounds) in configs.into_iter().zip(&mut rounds) {
            rounds.push(levada.configured(config).with_dev(&paths, |dev| run_mix(&dev.api))?);
        }
    }
    let [[rate, instances], [rate_off, instances_off]] =
        rounds.map(|rounds| [0, 1].map(|part| Figure::of(rounds.iter().map(|round| round[part]))));
    report
        .row("the mix", "runs/s", rate)
        .beside("no reclaiming", rate_off)
        .target(Target::RatioAtLeast(2.5));
    report.row("its instances", "at once", instances).beside("no reclaiming", instances_off);
    Ok(())
}

/// Returns the runs a second of all workflows together, and the number of instances meanwhile.
fn run_mix(api: &Api) -> Result<[f64; 2]> {
    let drive = |name| {
        let mut load = Load::connect(api, Workload { in_flight: IN_FLIGHT, ..START.of(name) })?;
        load.drive(seconds(6.0), 0)?;
        anyhow::Ok(load.drive(seconds(6.0), 0)?.summary().runs_per_second)
    };
    scope(|scope| {
        let loads = MIX.map(|(name, _)| scope.spawn(move || drive(name)));
        sleep(seconds(10.0));
        let instances = api.metric("instances")?;
        let rates = loads.into_iter().map(|load| load.join().expect("it does not panic"));
        Ok([rates.sum::<Result<f64>>()?, instances])
    })
}

pub fn fairness(levada: &Levada, report: &mut Report) -> Result<()> {
    let batch = modest("batch", 20.0, |file| {
        let call = json!({"call": "work", "with": {"x": "${ x }"}});
        file["steps"] = json!([{"foreach": "${ lists.range(1000) }", "as": "x", "steps": [call]}]);
    })?;
    let quick = modest("quick", 0.02, |_| {})?;
    let levada = levada.configured(pick("", "slots = 8")).on_two_nodes();
    levada.with_dev(&[batch.path(), quick.path()], |dev| {
        let alone = time_quick_runs(&dev.api)?;
        fill(&dev.api)?;
        let beside = time_quick_runs(&dev.api)?;
        report
            .row("a run of 20 ms, p99", "ms", beside)
            .beside("alone", alone)
            .target(Target::Under(100.0));
        let (later, began) = (modest("later", 0.0, |_| {})?, Instant::now());
        dev.deploy(later.path())?;
        report.row("a deploy", "s", began.elapsed().as_secs_f64()).target(Target::Under(3.0));
        Ok(())
    })
}

/// Starts the batch, and returns when no more of its calls begin on either node.
fn fill(api: &Api) -> Result<()> {
    let run = api.connect()?.exchange(&api.post("/v1/workflows/batch/runs", "{}"))?;
    let run: Value = serde_json::from_slice(&run)?;
    let path = format!("/v1/runs/{}/steps", run["id"].as_str().context("the run has no id")?);
    let (mut before, began) = (BTreeMap::new(), Instant::now());
    loop {
        sleep(Duration::from_secs(1));
        let (steps, mut running) = (api.json(&path)?, BTreeMap::<String, u32>::new());
        let steps = steps["steps"].as_array().context("no steps came")?.iter();
        for step in steps.filter(|step| step["status"] == "running" && step["step"] == "work") {
            *running.entry(step["node"].to_string()).or_default() += 1;
        }
        if running.values().filter(|calls| **calls > 4).count() == 2 && running == before {
            return Ok(());
        }
        ensure!(began.elapsed() < Duration::from_secs(60), "the batch has only {running:?}");
        before = running;
    }
}

fn time_quick_runs(api: &Api) -> Result<f64> {
    let samples = Load::connect(api, START.of("quick"))?.drive(Duration::ZERO, pick(300, 10))?;
    Figure::latency(&[samples.summary()]).p99_ms.context("it has runs")
}
