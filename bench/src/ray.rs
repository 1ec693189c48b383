//! Ray Compiled Graphs, through the scripts in `bench/peers`.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::child::Child;
use crate::samples::Samples;

/// The sandbox's exit status where it cannot make its namespaces.
const UNAVAILABLE: i32 = 77;
/// Longer than the sandbox's own limit, which should be the one to act.
const LIMIT: Duration = Duration::from_secs(180);

pub enum Outcome {
    Measured(Samples),
    Unavailable { reason: String },
}

/// Starts a Ray for this workload alone. None of its processes is left when this returns.
pub fn measure(workload: &str, warm_up: Duration, duration: Duration) -> Result<Outcome> {
    let mut command = Command::new("python3");
    command.arg(Path::new(crate::SOURCES).join("peers/ray_sandbox.py")).arg(workload);
    command.args([warm_up, duration].map(|span| span.as_secs_f64().to_string()));
    let mut child = Child::spawn(&mut command)?;
    let status = child.wait(LIMIT)?.context("the script did not end")?;
    if status.code() == Some(UNAVAILABLE) {
        return Ok(Outcome::Unavailable { reason: child.last_words().replace('\n', "; ") });
    }
    ensure!(status.success(), "the script failed ({status}):\n{}", child.last_words());
    parse(&child.stdout()?).map(Outcome::Measured).context("the script printed no timings")
}

fn parse(stdout: &str) -> Option<Samples> {
    let timings: Value = serde_json::from_str(stdout.lines().last()?).ok()?;
    let latencies = timings["latencies"].as_array().filter(|runs| !runs.is_empty())?;
    Some(Samples {
        latencies_s: latencies.iter().map(Value::as_f64).collect::<Option<_>>()?,
        elapsed_s: timings["elapsed"].as_f64()?,
    })
}
