//! What durability costs: `chain10` in each of its modes on one agent, beside a bare disk sync.

use std::time::Duration;

use anyhow::Result;

use super::floor::sync_ms;
use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::{self, Dev, Levada, Load, Variant};
use crate::samples::Figure;
use crate::workload::{CHAIN10, THROUGHPUT};

const MODES: [&str; 3] = ["none", "run", "step"];

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let copies = MODES.iter().map(|mode| Variant::with_durability(CHAIN10.workflow, mode, mode));
    let copies = copies.collect::<Result<Vec<_>>>()?;
    let folders: Vec<&str> = copies.iter().map(Variant::path).collect();
    let mut loaded = [const { Vec::new() }; 3];
    let [mut added_ms, mut floors_ms, mut syncs] = [const { Vec::new() }; 3];
    for _ in 0..pick(5, 1) {
        levada.with_dev(&folders, |Dev { api, .. }| {
            let alone_ms = |mode| rig::measure(api, CHAIN10.of(mode)).map(|round| round.median_ms);
            added_ms.push(alone_ms("run")? - alone_ms("none")?);
            for (mode, rounds) in MODES.into_iter().zip(&mut loaded) {
                rounds.push(rig::measure(api, THROUGHPUT.of(mode))?);
            }
            let mut load = Load::connect(api, CHAIN10.of("run"))?;
            let before = api.metric("journal_syncs_total")?;
            let runs = load.drive(Duration::ZERO, pick(1000, 50))?.latencies_s.len();
            syncs.push((api.metric("journal_syncs_total")? - before) / runs as f64);
            Ok(())
        })?;
        floors_ms.push(sync_ms()?);
    }
    let [none, run, step] = loaded.map(|rounds| Figure::rate(&rounds));
    let row = report.row("syncs, by default", "a run", Figure::of(syncs));
    row.beside("the fewest", 1.0).target(Target::RatioAtMost(1.0));
    report
        .row("added to chain10", "ms", Figure::of(added_ms))
        .beside("a bare sync", Figure::of(floors_ms));
    let row = report.row("throughput, by default", "runs/s", run);
    row.beside("durability none", none).target(Target::RatioAtLeast(0.8));
    report.row("throughput, durability step", "runs/s", step).beside("durability none", none);
    Ok(())
}
