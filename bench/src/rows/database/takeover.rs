//! How long the loss of a home holds up its runs, and the loss of the leader a deploy.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::{Cluster, Levada, Variant};
use crate::samples::Figure;

const TARGET: Target = Target::Under(10.0);
const PATIENCE: Duration = Duration::from_secs(60);

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let (mut runs_s, mut deploy_s) = (Vec::new(), Vec::new());
    for _ in 0..pick(3, 1) {
        let Some(postgres) = super::postgres(report) else { return Ok(()) };
        let mut cluster = Cluster::with_database(levada, &postgres.url(), 3)?;
        runs_s.push(lose_home(&mut cluster)?.as_secs_f64());
        deploy_s.push(lose_leader(&mut cluster)?.as_secs_f64());
    }
    report.row("a lost home's runs have ended", "s", Figure::of(runs_s)).target(TARGET);
    report.row("a deploy after the leader's loss", "s", Figure::of(deploy_s)).target(TARGET);
    Ok(())
}

/// Kills a home whose runs sleep until just after that.
fn lose_home(cluster: &mut Cluster) -> Result<Duration> {
    let nap = Variant::of("start", |file| {
        *file = json!({"name": "nap", "steps": [{"sleep": "4s"}, {"value": "${ input }"}]})
    })?;
    cluster.deploy(nap.path())?;
    let (mut connection, mut ids) = (cluster.api().connect()?, Vec::new());
    for input in 0..pick(500, 20) {
        let request = cluster.api().post("/v1/workflows/nap/runs", &input.to_string());
        let run: Value = serde_json::from_slice(&connection.exchange(&request)?)?;
        ids.push(run["id"].as_str().context("no id came")?.to_owned());
    }
    cluster.agents.remove(0).kill()?;
    let killed_at = Instant::now();
    for (input, id) in ids.iter().enumerate() {
        let path = format!("/v1/runs/{id}?wait=true");
        let run = until_it_works(|| cluster.api().json(&path))?;
        ensure!(run["output"] == input, "input {input} gave {run}");
    }
    Ok(killed_at.elapsed())
}

fn lose_leader(cluster: &mut Cluster) -> Result<Duration> {
    let folder = Variant::with_durability("start", "later", "run")?;
    cluster.replace_controller()?.kill()?;
    let killed_at = Instant::now();
    until_it_works(|| cluster.deploy(folder.path()))?;
    Ok(killed_at.elapsed())
}

fn until_it_works<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(_) if began.elapsed() < PATIENCE => sleep(Duration::from_millis(50)),
            outcome => return outcome,
        }
    }
}
