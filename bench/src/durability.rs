//! What durability costs: `chain10` in each of its modes on one agent, beside a bare disk sync.

use std::fs;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::Result;
use tempfile::TempDir;

use crate::levada::{self, Levada};
use crate::load::Load;
use crate::report::{Report, Row, Target};
use crate::rounds::on_levada;
use crate::samples::{Summary, percentile};
use crate::workload::{CHAIN10, THROUGHPUT};

const ROUNDS: usize = 5;
const MODES: [&str; 3] = ["none", "run", "step"];

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let copies = MODES.iter().map(|mode| chain10_with(mode)).collect::<Result<Vec<_>>>()?;
    let folders: Vec<&str> = copies.iter().filter_map(|copy| copy.path().to_str()).collect();
    let (mut alone, mut loaded) = ([const { Vec::new() }; 3], [const { Vec::new() }; 3]);
    let (mut floors_ms, mut syncs) = (Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        eprintln!("durability: round {round} of {ROUNDS}");
        levada.with_dev(&folders, |dev| {
            for (index, mode) in MODES.into_iter().enumerate() {
                alone[index].push(on_levada(dev, CHAIN10.of(mode))?);
                loaded[index].push(on_levada(dev, THROUGHPUT.of(mode))?);
            }
            let before = dev.metric("journal_syncs_total")?;
            let runs = Load::connect(dev, CHAIN10.of("run"))?
                .drive(Duration::ZERO, 1000)?
                .latencies_s
                .len();
            syncs.push((dev.metric("journal_syncs_total")? - before) / runs as f64);
            Ok(())
        })?;
        floors_ms.push(sync_ms()?);
    }
    let [none_ms, run_ms, step_ms] = alone.map(|rounds| Summary::across(&rounds).median_ms);
    let [none, run, step] = loaded.map(|rounds| Summary::across(&rounds).runs_per_second);
    let (floor_ms, syncs) = (percentile(&mut floors_ms, 50), percentile(&mut syncs, 50));
    for row in [
        Row::plain("durability (syncs)", "a run", syncs, Some(1.0), Some(Target::AtMostPeer)),
        Row::plain("durability (added to chain10)", "ms", run_ms - none_ms, Some(floor_ms), None),
        Row::plain(
            "durability (throughput)",
            "runs/s",
            run,
            Some(none),
            Some(Target::RatioOver(0.8)),
        ),
        Row::plain("durability (step, chain10)", "ms", step_ms, Some(none_ms), None),
        Row::plain("durability (step, throughput)", "runs/s", step, Some(none), None),
    ] {
        report.push(row);
    }
    report.note("The peer of `durability` is `durability: none`, and for the time added a bare write and sync.");
    Ok(())
}

/// A copy that is named for the mode.
fn chain10_with(mode: &str) -> Result<TempDir> {
    let copy = TempDir::new()?;
    for entry in fs::read_dir(levada::folder(CHAIN10.workflow))? {
        let entry = entry?;
        if let Ok(text) = fs::read_to_string(entry.path()) {
            let text = text.replace("name: chain10", &format!("name: {mode}"));
            fs::write(
                copy.path().join(entry.file_name()),
                text.replace("durability: none", &format!("durability: {mode}")),
            )?;
        }
    }
    Ok(copy)
}

/// The cheapest kind: over blocks that are there already.
fn sync_ms() -> Result<f64> {
    let scratch = levada::scratch_on_disk()?;
    let file = tempfile::tempfile_in(scratch.path())?;
    file.write_all_at(&vec![0; 1 << 20], 0)?;
    file.sync_all()?;
    let time = |index: u64| {
        let began = Instant::now();
        file.write_all_at(&[1; 400], index * 400).and_then(|()| file.sync_data())?;
        Ok(began.elapsed().as_secs_f64() * 1e3)
    };
    Ok(percentile(&mut (0..1000).map(time).collect::<Result<Vec<_>>>()?, 50))
}
