//! What the eBPF probes cost. They see the whole machine, so agents with and without take turns.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::levada::{Dev, Levada};
use crate::load::Load;
use crate::report::{Report, Row, Target};
use crate::samples::percentile;
use crate::words;
use crate::workload::CHAIN10;

/// One agent's time differs from the next one's by more than the target, so it takes many.
const CHAIN_PAIRS: usize = 101;
const WORDS_PAIRS: usize = 15;
const TURN: Duration = Duration::from_millis(150);

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        report.note("`probes` was skipped: it needs root.");
        return Ok(());
    }
    compare(levada, report, CHAIN10.workflow, CHAIN_PAIRS, |dev| {
        let mut load = Load::connect(dev, CHAIN10)?;
        load.drive(TURN, 50)?;
        Ok(load.drive(TURN, 50)?.summary().median_ms)
    })?;
    let words_ms = |dev: &Dev| Ok(words::measure(dev, 5, false)?.run_ms);
    compare(levada, report, words::WORKFLOW, WORDS_PAIRS, words_ms)
}

fn compare(
    levada: &Levada,
    report: &mut Report,
    workflow: &str,
    pairs: usize,
    time_ms: impl Fn(&Dev) -> Result<f64>,
) -> Result<()> {
    eprintln!("probes: {pairs} pairs of agents with {workflow}");
    let unprobed = levada.configured("no_probes = true");
    let (mut without, mut ratios) = (Vec::new(), Vec::new());
    for pair in 0..pairs {
        let mut times = [0.0; 2];
        for side in [pair % 2, 1 - pair % 2] {
            let (levada, source) = [(levada, "ebpf"), (&unprobed, "cgroup")][side];
            times[side] = levada.with_dev(&[workflow], |dev| {
                let time = time_ms(dev)?;
                let is_so = dev.get("/metrics")?.contains(&format!("source=\"{source}\""));
                ensure!(is_so, "memory is not read by {source}");
                Ok(time)
            })?;
        }
        without.push(times[1]);
        ratios.push(times[0] / times[1]);
    }
    let (name, without) = (format!("probes ({workflow})"), percentile(&mut without, 50));
    let [low, ratio, high] = [25, 50, 75].map(|rank| percentile(&mut ratios, rank));
    report.note(format!(
        "`{name}` is the median of {pairs} pairs of agents, with and without `--no-probes`; \
         half of the pairs are from {low:.3}× to {high:.3}×."
    ));
    report.push(Row::plain(
        name,
        "ms",
        without * ratio,
        Some(without),
        Some(Target::RatioUnder(1.02)),
    ));
    Ok(())
}
