//! Jobs as people write them, with default durability, beside Ray.

use std::time::Duration;

use anyhow::Result;

use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::peers::Peer;
use crate::rig::{self, Dev, Levada, Load};
use crate::samples::Figure;
use crate::workload::{COMPUTE, RECORDS, TABLE, WAITS, Workload};

pub struct Job {
    workload: Workload,
    /// How many times as fast as Ray it should be.
    times: f64,
    /// The most memory for the agent and its instances together.
    most_mib: Option<f64>,
    /// The most that a fresh agent's first run may take, as a multiple of its later ones.
    first_run: Option<f64>,
}

pub const WAITING: Job = Job { most_mib: Some(150.0), ..Job::new(WAITS, 2.0) };
pub const COMPUTING: Job = Job { first_run: Some(1.15), ..Job::new(COMPUTE, 1.1) };
pub const PASSING_RECORDS: Job = Job::new(RECORDS, 1.3);
pub const TABLES: Job = Job::new(TABLE, 1.5);

impl Job {
    const fn new(workload: Workload, times: f64) -> Self {
        Self { workload, times, most_mib: None, first_run: None }
    }

    pub fn measure(&self, levada: &Levada, has_peers: bool, report: &mut Report) -> Result<()> {
        let (name, peer) = (self.workload.workflow, Peer::RayTasks);
        let (mut ours, mut theirs, mut peak_mib) = (Vec::new(), Vec::new(), 0.0);
        let mut first_runs = Vec::new();
        for _ in 0..pick(3, 1) {
            levada.with_dev(&[name], |dev: &Dev| {
                let first = Load::connect(&dev.api, self.workload)?.drive(Duration::ZERO, 1)?;
                first_runs.push(first.summary().median_ms);
                ours.push(rig::measure(&dev.api, self.workload)?);
                peak_mib = dev.agent()?.peak_mib_with_descendants()?.max(peak_mib);
                Ok(())
            })?;
            if has_peers {
                match peer.measure(name)? {
                    Ok(round) => theirs.push(round),
                    Err(why) => report.note(format!("Ray was skipped: {why}.")),
                }
            }
        }
        let row = report.row("a run", "ms", Figure::latency(&ours));
        if !theirs.is_empty() {
            row.beside("Ray", Figure::latency(&theirs))
                .target(Target::RatioAtMost(1.0 / self.times));
        }
        let row = report.row("a fresh agent's first run", "ms", Figure::of(first_runs));
        row.beside("its later ones", Figure::latency(&ours))
            .target(self.first_run.map(Target::RatioAtMost));
        let row = report.row("the peaks of the agent and its instances", "MiB", peak_mib);
        row.target(self.most_mib.map(Target::Under));
        Ok(())
    }
}
