//! `chain10` at a fixed rate of arrival, as a share of the same agent's `throughput`.

use anyhow::Result;
use levada_rig::Containerd;

use crate::effort::{pick, seconds};
use crate::report::{Report, Target};
use crate::rig::{self, Dev, Levada, Load, Variant};
use crate::samples::{Figure, Summary};
use crate::workload::{CHAIN10, THROUGHPUT, Workload};

const CONNECTIONS: usize = 256;
const TARGET_PERCENT: u32 = 50;

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    at_shares(levada, "durability none", "none", &[10, 25, TARGET_PERCENT, 75], report)?;
    at_shares(levada, "durability run", "run", &[TARGET_PERCENT], report)?;
    if let Some(containerd) = Containerd::start() {
        at_shares(
            &levada.in_containers(&containerd),
            "in containers",
            "none",
            &[TARGET_PERCENT],
            report,
        )?;
    }
    report.note("A run's time counts from when it was due, so a late send counts against it.");
    Ok(())
}

fn at_shares(
    levada: &Levada,
    how: &str,
    durability: &str,
    percents: &[u32],
    report: &mut Report,
) -> Result<()> {
    let folder = Variant::with_durability(CHAIN10.workflow, CHAIN10.workflow, durability)?;
    let round = |dev: &Dev| -> Result<Vec<Summary>> {
        let peak = rig::measure(&dev.api, THROUGHPUT)?.runs_per_second;
        let mut load = Load::connect(&dev.api, Workload { in_flight: CONNECTIONS, ..CHAIN10 })?;
        let pace = |percent: &u32| load.pace(seconds(3.0), peak * f64::from(*percent) / 100.0);
        percents.iter().map(pace).map(|samples| Ok(samples?.summary())).collect()
    };
    let rounds = (0..pick(5, 1)).map(|_| levada.with_dev(&[folder.path()], round));
    let rounds = rounds.collect::<Result<Vec<_>>>()?;
    for (index, percent) in percents.iter().enumerate() {
        let of = |figure: fn(&Summary) -> f64| {
            Figure::of(rounds.iter().map(|round| figure(&round[index])))
        };
        let median = format!("p50, at {:.0} runs/s", of(|round| round.runs_per_second).value);
        let is_judged = *percent == TARGET_PERCENT && (percents.len() > 1 || durability == "run");
        let target = is_judged.then_some(Target::RatioAtMost(3.0));
        let row = report.row(
            format!("p99 at {percent}% of the peak, {how}"),
            "ms",
            of(|round| round.p99_ms),
        );
        row.beside(median, of(|round| round.median_ms)).target(target);
    }
    Ok(())
}
