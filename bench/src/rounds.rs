//! Levada and Ray on the same workloads. They take turns, so that a host whose speed drifts
//! treats both alike, and neither runs while the other is measured.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::levada::{Dev, Levada};
use crate::load::Load;
use crate::options::Options;
use crate::ray::{self, Outcome};
use crate::report::{Figure, Report, Row, Target};
use crate::samples::Summary;
use crate::workload::{COMPARED, Workload};

const ROUNDS: usize = 3;
const WARM_UP: Duration = Duration::from_secs(1);
const MEASURE: Duration = Duration::from_secs(2);
const FEWEST_RUNS: usize = 20;

/// Adds a row for each selected workload, and returns Levada's figures.
pub fn measure(
    levada: &Levada,
    options: &Options,
    report: &mut Report,
) -> Result<Vec<(Workload, Summary)>> {
    let workloads: Vec<Workload> =
        COMPARED.into_iter().filter(|workload| options.selects(workload.name)).collect();
    if workloads.is_empty() {
        return Ok(Vec::new());
    }
    // Both of Levada's ways to pass data are set against the one way that Ray has.
    let mut ray_names: Vec<&str> = workloads.iter().map(|workload| workload.name).collect();
    ray_names.dedup();
    let mut ray_skipped = options.no_ray.then(|| "--no-ray was given".to_owned());

    let workflows: Vec<&str> = workloads.iter().map(|workload| workload.workflow).collect();
    let mut ours = vec![Vec::new(); workloads.len()];
    let mut rays: BTreeMap<&str, Vec<Summary>> = BTreeMap::new();
    for round in 1..=ROUNDS {
        levada.with_dev(&workflows, |dev| {
            for (workload, rounds) in workloads.iter().zip(&mut ours) {
                let label = workload.label();
                let summary = on_levada(dev, *workload).with_context(|| label.clone())?;
                show_progress(round, "Levada", &label, summary);
                rounds.push(summary);
            }
            Ok(())
        })?;
        for name in &ray_names {
            if ray_skipped.is_some() {
                break;
            }
            match ray::measure(name, WARM_UP, MEASURE).with_context(|| format!("Ray, {name}"))? {
                Outcome::Measured(samples) => {
                    let summary = samples.summary();
                    show_progress(round, "Ray", name, summary);
                    rays.entry(name).or_default().push(summary);
                }
                Outcome::Unavailable { reason } => {
                    ray_skipped = Some(format!("its namespaces cannot be made here ({reason})"));
                }
            }
        }
    }

    report.note(format!(
        "Workloads: the median of {ROUNDS} rounds of {MEASURE:?}, each after {WARM_UP:?} of \
         warm-up. Levada is called over HTTP, with `durability: none`."
    ));
    report.note(match ray_skipped {
        Some(reason) => format!("Ray was skipped: {reason}."),
        None => {
            "The workloads' peer is Ray Compiled Graphs, called in process, not durable.".into()
        }
    });
    let ours = ours.iter().map(|rounds| Summary::across(rounds));
    let measured: Vec<_> = workloads.into_iter().zip(ours).collect();
    for (workload, summary) in &measured {
        let ray = rays.get(workload.name).map(|rounds| Summary::across(rounds));
        report.push(row(workload, *summary, ray));
    }
    Ok(measured)
}

pub fn on_levada(dev: &Dev, workload: Workload) -> Result<Summary> {
    let mut load = Load::connect(dev, workload)?;
    load.drive(WARM_UP, FEWEST_RUNS)?;
    Ok(load.drive(MEASURE, FEWEST_RUNS)?.summary())
}

fn show_progress(round: usize, system: &str, label: &str, summary: Summary) {
    let Summary { median_ms, runs_per_second, .. } = summary;
    eprintln!(
        "round {round}/{ROUNDS}  {system:<6}  {label:<16} {median_ms:>8.3} ms \
         {runs_per_second:>7.0} runs/s"
    );
}

fn row(workload: &Workload, ours: Summary, ray: Option<Summary>) -> Row {
    let is_rate = workload.in_flight > 1;
    let figure = |summary: Summary| Figure {
        value: if is_rate { summary.runs_per_second } else { summary.median_ms },
        p99_ms: Some(summary.p99_ms),
    };
    let level = if is_rate { Target::AtLeastPeer } else { Target::AtMostPeer };
    Row {
        name: workload.label(),
        unit: if is_rate { "runs/s" } else { "ms" },
        levada: Some(figure(ours)),
        peer: ray.map(figure),
        target: workload.must_match_ray.then_some(level),
    }
}
