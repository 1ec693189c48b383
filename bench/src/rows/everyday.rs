//! Jobs as people write them, with default durability, beside Ray.

use anyhow::Result;

use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::peers::Peer;
use crate::rig::{self, Dev, Levada};
use crate::samples::Figure;
use crate::workload::{TABLE, WAITS, Workload};

pub struct Job {
    workload: Workload,
    /// How many times as fast as Ray it should be.
    times: f64,
    /// The most memory for the agent and its instances together.
    most_mib: Option<f64>,
}

pub const WAITING: Job = Job { workload: WAITS, times: 2.0, most_mib: Some(150.0) };
pub const TABLES: Job = Job { workload: TABLE, times: 1.5, most_mib: None };

impl Job {
    pub fn measure(&self, levada: &Levada, has_peers: bool, report: &mut Report) -> Result<()> {
        let (name, peer) = (self.workload.workflow, Peer::RayTasks);
        let (mut ours, mut theirs, mut peak_mib) = (Vec::new(), Vec::new(), 0.0);
        for _ in 0..pick(3, 1) {
            levada.with_dev(&[name], |dev: &Dev| {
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
        let row = report.row("the peaks of the agent and its instances", "MiB", peak_mib);
        row.target(self.most_mib.map(Target::Under));
        Ok(())
    }
}
