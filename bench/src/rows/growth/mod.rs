//! The cost of a unit of work, as steps, items, bytes and runs in flight grow ten and a hundred times.

pub mod controller;
pub mod messages;

use anyhow::Result;

use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::{self, Levada, Variant};
use crate::samples::Figure;
use crate::workload::{CHAIN10, Shape, Workload};

/// Room for noise and for colder caches. A square would give 10 or 100.
const LINEAR: Target = Target::RatioAtMost(1.5);

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let plain = |workload: Workload| Ok((workload, Variant::of(workload.workflow, |_| {})?));
    grow(levada, report, ("steps", "µs a step"), pick(10, 2), |steps| {
        Ok((Workload::new("chain", Shape::Chain { steps }), Variant::chain("chain", steps, false)?))
    })?;
    for (workflow, what) in [("foreach", "items"), ("loop", "iterations")] {
        grow(levada, report, (what, "µs a call"), pick(1000, 5), |calls| {
            plain(Workload::new(workflow, Shape::Repeat { calls }))
        })?;
    }
    grow(levada, report, ("MiB passed", "µs a MiB"), 1, |size| plain(Workload::passing(size)))?;
    grow(levada, report, ("runs in flight", "µs a run"), pick(32, 2), |runs| {
        plain(Workload { in_flight: runs as usize, ..CHAIN10 })
    })
}

fn grow(
    levada: &Levada,
    report: &mut Report,
    (what, unit): (&str, &'static str),
    smallest: u64,
    make: impl Fn(u64) -> Result<(Workload, Variant)>,
) -> Result<()> {
    let sizes = [smallest, smallest * 10, smallest * 100];
    let (mut costs, mut peaks) = ([const { Vec::new() }; 3], [const { Vec::new() }; 3]);
    for _ in 0..pick(3, 1) {
        for (index, size) in sizes.into_iter().enumerate() {
            let (workload, folder) = make(size)?;
            levada.with_dev(&[folder.path()], |dev| {
                let round = rig::measure(&dev.api, workload)?;
                costs[index].push(match workload.in_flight {
                    1 => round.median_ms * 1e3 / size as f64,
                    _ => 1e6 / round.runs_per_second,
                });
                peaks[index].push(dev.agent()?.peak_mib()?);
                Ok(())
            })?;
        }
    }
    let (costs, peaks) = (costs.map(Figure::of), peaks.map(Figure::of));
    for index in [1, 2] {
        let (name, before) = (format!("{} {what}", sizes[index]), sizes[index - 1].to_string());
        report.row(&name, unit, costs[index]).beside(&before, costs[index - 1]).target(LINEAR);
        let memory = report.row(format!("{name}, the agent's peak"), "MiB", peaks[index]);
        memory.beside(before, peaks[index - 1]).target(Target::RatioAtMost(10.0));
    }
    Ok(())
}
