//! `levada run` of a one-step workflow, from spawn to exit.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::http::PATIENCE;
use crate::rig::{Child, Levada, folder};
use crate::samples::Figure;
use crate::workload::{SEEDS, START};

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let times = SEEDS.take(pick(15, 2)).map(|seed| run_ms(levada, seed));
    let figure = Figure::of(times.collect::<Result<Vec<_>>>()?);
    report.row("`levada run` of one step", "ms", figure).target(Target::Under(300.0));
    Ok(())
}

fn run_ms(levada: &Levada, seed: u8) -> Result<f64> {
    let scratch = tempfile::tempdir()?;
    let mut command = levada.command(scratch.path());
    command.arg("run").arg(folder(START.workflow)).args(["--input", &START.input(seed)]);

    let began = Instant::now();
    let mut child = Child::spawn(&mut command)?;
    let status = child.wait(PATIENCE)?;
    let elapsed = began.elapsed();

    let status = status.with_context(|| format!("`levada run` hangs:\n{}", child.last_words()))?;
    ensure!(status.success(), "`levada run` failed ({status}):\n{}", child.last_words());
    START.check(seed, child.stdout()?.as_bytes())?;
    Ok(elapsed.as_secs_f64() * 1e3)
}
