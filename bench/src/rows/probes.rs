//! What the eBPF probes cost. They see the whole machine, so agents with and without take turns.

use anyhow::{Result, ensure};

use super::{pairs, words};
use crate::effort::{pick, seconds};
use crate::report::{Report, Target};
use crate::rig::{Api, Levada, Load};
use crate::workload::CHAIN10;

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        report.note("Skipped: it needs root.");
        return Ok(());
    }
    compare(levada, report, CHAIN10.workflow, pick(51, 1), |api| {
        let mut load = Load::connect(api, CHAIN10)?;
        load.drive(seconds(0.15), 50)?;
        Ok(load.drive(seconds(0.15), 50)?.summary().median_ms)
    })?;
    report.note(pairs::METHOD);
    let words_ms = |api: &Api| Ok(words::measure(api, pick(5, 1), false)?.run_ms);
    compare(levada, report, words::WORKFLOW, pick(7, 1), words_ms)
}

fn compare(
    levada: &Levada,
    report: &mut Report,
    workflow: &str,
    pairs: usize,
    time_ms: impl Fn(&Api) -> Result<f64>,
) -> Result<()> {
    let unprobed = levada.configured("no_probes = true");
    let [with, without] = pairs::with_and_without(pairs, |has_probes| {
        let (levada, source) = if has_probes { (levada, "ebpf") } else { (&unprobed, "cgroup") };
        levada.with_dev(&[workflow], |dev| {
            let time = time_ms(&dev.api)?;
            let is_so = dev.api.get("/metrics")?.contains(&format!("source=\"{source}\""));
            ensure!(is_so, "memory is not read by {source}");
            Ok(time)
        })
    })?;
    report
        .row(workflow, "ms", with)
        .beside("`--no-probes`", without)
        .target(Target::RatioAtMost(1.02));
    Ok(())
}
