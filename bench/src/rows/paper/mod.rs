//! The experiments of the FaaSFlow paper, on three agents in network namespaces.

pub mod behind;
pub mod data;
mod master;
pub mod overhead;
mod stopwatch;
mod subject;
mod tasks;
pub mod together;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use subject::Subject;

use crate::effort::pick;
use crate::options::Options;
use crate::report::Report;
use crate::rig::{Cluster, Levada, Network};

/// The controller plans again once it has seen 20 runs, and waits a little for their metrics.
const TRAINING_RUNS: usize = 21;
const PLANNING_TIME: Duration = Duration::from_secs(5);

pub struct Lab<'a> {
    levada: &'a Levada,
    corpus: PathBuf,
    network: Network,
}

impl<'a> Lab<'a> {
    /// `None`, with a note, where the experiments cannot run.
    pub fn new(levada: &'a Levada, options: &Options, report: &mut Report) -> Result<Option<Self>> {
        let Some(corpus) = options.corpus().filter(|_| rustix::process::geteuid().is_root()) else {
            report.note("Skipped: it needs root, and `--corpus`.");
            return Ok(None);
        };
        Ok(Some(Self { levada, corpus, network: Network::new()? }))
    }

    /// With default settings.
    fn cluster(&self) -> Result<Cluster> {
        Cluster::start(self.levada, &self.network, 7400, true)
    }
}

/// Deploys them, and returns once the controller has planned them from what it measured.
fn settle(cluster: &Cluster, subjects: &[Subject]) -> Result<()> {
    for subject in subjects {
        cluster.deploy(subject.folder.path())?;
        subject.take_turns([cluster], pick(TRAINING_RUNS, 1))?;
    }
    std::thread::sleep(pick(PLANNING_TIME, Duration::ZERO));
    Ok(())
}
