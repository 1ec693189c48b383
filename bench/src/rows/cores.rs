//! What more threads gain where the engine is the bound, and what they cost a quick chain.

use anyhow::Result;

use super::pairs;
use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::{self, Levada};
use crate::samples::{Figure, Summary};
use crate::workload::{CHAIN10, COUNTING, Workload};

/// Enough that each thread has another run while the client sends the next.
const RUNS_A_THREAD: usize = 8;
const MOST_THREADS: usize = 64;

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let cores = std::thread::available_parallelism()?.get().min(MOST_THREADS);
    let doublings = std::iter::successors(Some(2), |count| Some(count * 2));
    let counts = doublings.take_while(|count| *count < cores).chain((cores > 1).then_some(cores));
    for threads in counts {
        let workload = Workload { in_flight: RUNS_A_THREAD * threads, ..COUNTING };
        let [many, one] = beside_one(levada, Some(threads), workload, |it| it.runs_per_second)?;
        let row = report.row(format!("`counting` on {threads} threads"), "runs/s", many);
        row.beside("one thread", one).target((threads == 2).then_some(Target::RatioAtLeast(1.6)));
    }
    for (name, threads) in [("by default", None), ("with a thread a core", Some(cores))] {
        let [many, one] = beside_one(levada, threads, CHAIN10, |it| it.median_ms)?;
        report.row(format!("`chain10` {name}"), "ms", many).beside("one thread", one);
    }
    report.note(pairs::METHOD);
    Ok(())
}

/// Measures a workload with that many threads, or the default number, and with one.
fn beside_one(
    levada: &Levada,
    threads: Option<usize>,
    workload: Workload,
    figure: fn(Summary) -> f64,
) -> Result<[Figure; 2]> {
    let config = |count| levada.configured(format!("threads = {count}"));
    let (many, one) = (threads.map_or_else(|| levada.clone(), config), config(1));
    pairs::with_and_without(pick(7, 1), |has_many| {
        let levada = if has_many { &many } else { &one };
        levada.with_dev(&[workload.workflow], |dev| rig::measure(&dev.api, workload).map(figure))
    })
}
