//! `levada run` of a one-step workflow, from spawn to exit.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::child::Child;
use crate::levada::{self, Levada};
use crate::report::{Figure, Report, Row, Target};
use crate::samples::percentile;
use crate::workload::{SEEDS, START};

const RUNS: usize = 15;
const TARGET_MS: f64 = 300.0;
const LIMIT: Duration = Duration::from_secs(60);

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    eprintln!("start: {RUNS} runs");
    let mut times_ms =
        SEEDS.take(RUNS).map(|seed| run_ms(levada, seed)).collect::<Result<Vec<_>>>()?;
    report.push(Row {
        name: "start".into(),
        unit: "ms",
        levada: Some(Figure::plain(percentile(&mut times_ms, 50))),
        peer: None,
        target: Some(Target::Under(TARGET_MS)),
    });
    Ok(())
}

fn run_ms(levada: &Levada, seed: u8) -> Result<f64> {
    let scratch = tempfile::tempdir()?;
    let mut command = levada.command(scratch.path());
    command.arg("run").arg(levada::folder(START.workflow)).args(["--input", &START.input(seed)]);

    let began = Instant::now();
    let mut child = Child::spawn(&mut command)?;
    let status = child.wait(LIMIT)?;
    let elapsed = began.elapsed();

    let status = status.with_context(|| format!("`levada run` hangs:\n{}", child.last_words()))?;
    ensure!(status.success(), "`levada run` failed ({status}):\n{}", child.last_words());
    START.check(seed, child.stdout()?.as_bytes())?;
    Ok(elapsed.as_secs_f64() * 1e3)
}
