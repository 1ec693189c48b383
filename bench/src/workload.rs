//! What is run, and what it must answer. `peers/ray_graphs.py` has the same workloads for Ray.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};

const PAGE_BYTES: u64 = 4096;

/// Inputs change from run to run, so that a stale buffer or another run's result is caught.
pub const SEEDS: RangeInclusive<u8> = 1..=255;

#[derive(Clone, Copy)]
enum Shape {
    Chain { steps: u64 },
    Fan { width: u64 },
    Pass { size_bytes: u64 },
}

#[derive(Clone, Copy)]
pub struct Workload {
    /// Selects it on the command line, and names Ray's counterpart.
    pub name: &'static str,
    /// Its folder under `bench/workflows`, and the workflow's name.
    pub workflow: &'static str,
    pub in_flight: usize,
    /// Whether the target is to be at least level with Ray.
    pub must_match_ray: bool,
    shape: Shape,
}

pub const CHAIN10_STEPS: u64 = 10;
pub const CHAIN10: Workload =
    Workload::new("chain10", "chain10", Shape::Chain { steps: CHAIN10_STEPS }).level_with_ray();
pub const THROUGHPUT: Workload = Workload { name: "throughput", in_flight: 32, ..CHAIN10 };
pub const BUSY: Workload =
    Workload { in_flight: 32, ..Workload::new("busy", "busy", Shape::Chain { steps: 1 }) };
pub const START: Workload = Workload::new("start", "start", Shape::Chain { steps: 1 });

pub const COMPARED: [Workload; 7] = [
    CHAIN10,
    Workload::new("fan32", "fan32", Shape::Fan { width: 32 }),
    Workload::new("pass1m", "buffer", Shape::Pass { size_bytes: 1 << 20 }),
    Workload::new("pass1m", "array", Shape::Pass { size_bytes: 1 << 20 }),
    Workload::new("pass64m", "buffer", Shape::Pass { size_bytes: 64 << 20 }).level_with_ray(),
    Workload::new("pass64m", "array", Shape::Pass { size_bytes: 64 << 20 }).level_with_ray(),
    THROUGHPUT,
];

impl Workload {
    const fn new(name: &'static str, workflow: &'static str, shape: Shape) -> Self {
        Self { name, workflow, in_flight: 1, must_match_ray: false, shape }
    }

    const fn level_with_ray(self) -> Self {
        Self { must_match_ray: true, ..self }
    }

    pub fn of(self, workflow: &'static str) -> Self {
        Self { workflow, ..self }
    }

    pub fn label(&self) -> String {
        match self.shape {
            Shape::Pass { .. } => format!("{} ({})", self.name, self.workflow),
            Shape::Chain { .. } | Shape::Fan { .. } => self.name.into(),
        }
    }

    pub fn input(&self, seed: u8) -> String {
        match self.shape {
            Shape::Pass { size_bytes } => format!(r#"{{"size":{size_bytes},"byte":{seed}}}"#),
            Shape::Chain { .. } | Shape::Fan { .. } => format!(r#"{{"x":{seed}}}"#),
        }
    }

    pub fn check(&self, seed: u8, output: &[u8]) -> Result<()> {
        let expected = match self.shape {
            Shape::Chain { steps } => u64::from(seed) + steps,
            Shape::Fan { width } => (u64::from(seed) + 1) * width,
            Shape::Pass { size_bytes } => u64::from(seed) * (size_bytes / PAGE_BYTES),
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
