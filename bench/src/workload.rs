//! What is run, and what it must answer. `peers/workloads.py` has the same for the peers.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Result, ensure};

const PAGE_BYTES: u64 = 4096;

/// Inputs change from run to run, so that a stale buffer or another run's result is caught.
pub const SEEDS: RangeInclusive<u8> = 1..=255;

#[derive(Clone, Copy)]
pub enum Shape {
    Chain { steps: u64 },
    Fan { width: u64 },
    Pass { size_bytes: u64 },
    Repeat { calls: u64 },
    Records { count: u64 },
    Table { rows: u64 },
}

#[derive(Clone, Copy)]
pub struct Workload {
    /// The workflow's name, and for most its folder under `bench/workflows`.
    pub workflow: &'static str,
    pub in_flight: usize,
    /// The time between an answer and the next run.
    pub pause: Duration,
    pub shape: Shape,
}

pub const CHAIN10: Workload = Workload::new("chain10", Shape::Chain { steps: 10 });
pub const SELDOM: Workload = Workload { pause: Duration::from_millis(50), ..CHAIN10 };
pub const FAN32: Workload = Workload::new("fan32", Shape::Fan { width: 32 });
pub const THROUGHPUT: Workload = Workload { in_flight: 32, ..CHAIN10 };
/// A `loop` of `value` steps, which calls nothing.
pub const COUNTING: Workload = Workload::new("counting", Shape::Chain { steps: 1000 });
pub const WAITS: Workload = Workload::new("waits", Shape::Repeat { calls: 2000 });
pub const COMPUTE: Workload = Workload::new("compute", Shape::Repeat { calls: 400 });
pub const RECORDS: Workload = Workload::new("records", Shape::Records { count: 100_000 });
/// Four columns of eight bytes make 64 MiB.
pub const TABLE: Workload = Workload::new("table", Shape::Table { rows: 1 << 21 });
pub const BUSY: Workload = Workload { in_flight: 32, ..START.of("busy") };
pub const START: Workload = Workload::new("start", Shape::Chain { steps: 1 });

impl Workload {
    pub const fn new(workflow: &'static str, shape: Shape) -> Self {
        Self { workflow, in_flight: 1, pause: Duration::ZERO, shape }
    }

    /// In a `levada.buffer`.
    pub const fn passing(mebibytes: u64) -> Self {
        Self::new("buffer", Shape::Pass { size_bytes: mebibytes << 20 })
    }

    pub const fn of(self, workflow: &'static str) -> Self {
        Self { workflow, ..self }
    }

    pub fn input(&self, seed: u8) -> String {
        match self.shape {
            Shape::Pass { size_bytes } => format!(r#"{{"size":{size_bytes},"byte":{seed}}}"#),
            Shape::Chain { .. } | Shape::Fan { .. } => format!(r#"{{"x":{seed}}}"#),
            Shape::Repeat { calls } => calls.to_string(),
            Shape::Records { count } => format!(r#"{{"count":{count},"first":{seed}}}"#),
            Shape::Table { rows } => format!(r#"{{"rows":{rows},"first":{seed}}}"#),
        }
    }

    pub fn check(&self, seed: u8, output: &[u8]) -> Result<()> {
        let expected = match self.shape {
            Shape::Chain { steps } => u64::from(seed) + steps,
            Shape::Fan { width } => (u64::from(seed) + 1) * width,
            Shape::Pass { size_bytes } => u64::from(seed) * (size_bytes / PAGE_BYTES),
            Shape::Repeat { calls } => calls,
            // Nine in ten are kept, and the first one's id is added.
            Shape::Records { count } => {
                count / 10 * 9 + u64::from(seed) + u64::from(seed.is_multiple_of(10))
            }
            Shape::Table { rows } => rows * u64::from(seed) + rows * (rows - 1) / 2,
        };
        ensure!(
            serde_json::from_slice::<u64>(output).is_ok_and(|found| found == expected),
            "wrong result: {} gave `{}`, not {expected}",
            self.input(seed),
            String::from_utf8_lossy(output).trim()
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_right_answer_passes() {
        assert!(CHAIN10.check(5, b"15\n").is_ok());
        for wrong in ["16", "\"15\"", "15.5", ""] {
            assert!(CHAIN10.check(5, wrong.as_bytes()).is_err(), "{wrong}");
        }
    }
}
