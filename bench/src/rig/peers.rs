//! Other systems, through the scripts in `bench/peers`.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Child;
use super::load::{measuring_time, warm_up_time};
use crate::samples::{Samples, Summary};

/// The sandbox's exit status where it cannot start the peer.
const UNAVAILABLE: i32 = 77;
/// Longer than the sandbox's own limit, which should be the one to act.
const LIMIT: Duration = Duration::from_secs(180);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Dbos,
    RayCompiled,
    RayTasks,
    Temporal,
}

impl Peer {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dbos => "DBOS",
            Self::RayCompiled => "Ray Compiled Graphs",
            Self::RayTasks => "Ray tasks",
            Self::Temporal => "Temporal",
        }
    }

    /// Starts it for this workload alone, and leaves none of its processes. The inner error says
    /// why it cannot run here.
    pub fn measure(self, workload: &str) -> Result<Result<Summary, String>> {
        self.measure_with(workload, &[])
    }

    /// As `measure`, with these variables in its environment.
    pub fn measure_with(
        self,
        workload: &str,
        env: &[(&str, String)],
    ) -> Result<Result<Summary, String>> {
        let script: &[&str] = match self {
            Self::Dbos => &["on_dbos.py"],
            Self::RayCompiled => &["on_ray.py", "compiled"],
            Self::RayTasks => &["on_ray.py", "tasks"],
            Self::Temporal => &["on_temporal.py"],
        };
        let mut command = Command::new("python3");
        command.arg(Path::new(crate::SOURCES).join("peers/sandbox.py")).args(script).arg(workload);
        command.args([warm_up_time(), measuring_time()].map(|time| time.as_secs_f64().to_string()));
        let mut child = Child::spawn(command.envs(env.iter().cloned()))?;
        let status = child.wait(LIMIT)?.context("the script did not end")?;
        if status.code() == Some(UNAVAILABLE) {
            levada_rig::skip(&child.last_words());
            return Ok(Err(child.last_words().replace('\n', "; ")));
        }
        ensure!(status.success(), "the script failed ({status}):\n{}", child.last_words());
        Ok(Ok(parse(&child.stdout()?).context("the script printed no timings")?.summary()))
    }
}

fn parse(stdout: &str) -> Option<Samples> {
    let timings: Value = serde_json::from_str(stdout.lines().last()?).ok()?;
    let latencies = timings["latencies"].as_array().filter(|runs| !runs.is_empty())?;
    Some(Samples {
        latencies_s: latencies.iter().map(Value::as_f64).collect::<Option<_>>()?,
        elapsed_s: timings["elapsed"].as_f64()?,
    })
}
