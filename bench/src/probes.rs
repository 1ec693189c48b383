//! What the eBPF probes cost. They see the whole machine, so agents with and without take turns.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::levada::{Dev, Levada};
use crate::load::Load;
use crate::report::{Figure, Report, Row, Target};
use crate::samples::percentile;
use crate::words;
use crate::workload::CHAIN10;

const PAIRS: usize = 21;
const TURN: Duration = Duration::from_millis(500);

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        report.note("`probes` was skipped: it needs root.");
        return Ok(());
    }
    let without = levada.configured("no_probes = true");
    let workflows = [CHAIN10.workflow, words::WORKFLOW];
    let mut pairs = Vec::new();
    for pair in 0..PAIRS {
        eprintln!("probes: pair {} of {PAIRS}", pair + 1);
        let mut times = [[0.0; 2]; 2];
        for side in [pair % 2, 1 - pair % 2] {
            let (levada, source) = [(levada, "ebpf"), (&without, "cgroup")][side];
            times[side] = levada.with_dev(&workflows, |dev| turn(dev, source))?;
        }
        pairs.push(times);
    }
    for (index, workflow) in ["chain10", "word count"].into_iter().enumerate() {
        let median = |figure: &dyn Fn(f64, f64) -> f64| {
            let figures = pairs.iter().map(|[with, without]| figure(with[index], without[index]));
            percentile(&mut figures.collect::<Vec<_>>(), 50)
        };
        let (without, ratio) = (median(&|_, without| without), median(&|a, b| a / b));
        report.push(Row {
            name: format!("probes ({workflow})"),
            unit: "ms",
            levada: Some(Figure::plain(without * ratio)),
            peer: Some(Figure::plain(without)),
            target: Some(Target::RatioUnder(1.02)),
        });
    }
    report.note(format!(
        "The peer of `probes` is `--no-probes`; the ratio is the median of {PAIRS} pairs of agents."
    ));
    Ok(())
}

/// The median times of `chain10` and of word count.
fn turn(dev: &Dev, source: &str) -> Result<[f64; 2]> {
    let mut load = Load::connect(dev, CHAIN10)?;
    load.drive(TURN, 20)?;
    let times = [load.drive(TURN, 20)?.summary().median_ms, words::measure(dev, 5)?.run_ms];
    let metrics = dev.get("/metrics")?;
    ensure!(metrics.contains(&format!("source=\"{source}\"")), "memory is not read by {source}");
    Ok(times)
}
