//! The CPU time that the agent and its instances spend on each run, polling included.

use anyhow::Result;

use crate::effort::{pick, seconds};
use crate::report::Report;
use crate::rig::{self, Dev, Levada, Load};
use crate::samples::Figure;
use crate::workload::{CHAIN10, SELDOM, THROUGHPUT, Workload};

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let paces = [("50 ms apart", SELDOM), ("back to back", CHAIN10), ("32 in flight", THROUGHPUT)];
    for (pace, workload) in paces {
        let round = |_| levada.with_dev(&[workload.workflow], |dev| cpu_ms_a_run(dev, workload));
        let rounds = (0..pick(3, 1)).map(round).collect::<Result<Vec<_>>>()?;
        report.row(format!("a run of `chain10`, {pace}"), "ms", Figure::of(rounds));
    }
    Ok(())
}

fn cpu_ms_a_run(dev: &Dev, workload: Workload) -> Result<f64> {
    rig::measure(&dev.api, workload)?;
    let (agent, mut load) = (dev.agent()?, Load::connect(&dev.api, workload)?);
    let before = agent.cpu_time_with_descendants()?;
    let runs = load.drive(seconds(2.0), 2)?.latencies_s.len();
    let spent = agent.cpu_time_with_descendants()?.saturating_sub(before);
    Ok(spent.as_secs_f64() * 1e3 / runs as f64)
}
