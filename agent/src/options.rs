//! What an agent is started with.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use levada_net::tls::OwnCertificate;
use levada_proto::control::Membership;
use serde::{Deserialize, Serialize};

use crate::cluster::Joining;
use crate::host::Allowance;
use crate::observe::TraceSettings;

#[derive(Serialize, Deserialize)]
pub struct Options {
    pub mode: Mode,
    pub data_dir: PathBuf,
    /// The folder for what must outlive this process: the journal and the code that it needs.
    /// Without it, no run is durable.
    pub kept_dir: Option<PathBuf>,
    /// The address for both HTTP and QUIC.
    pub listen: SocketAddr,
    /// The address at which others reach this agent, if `listen` does not say.
    pub advertise: Option<IpAddr>,
    pub allowance: Allowance,
    pub runs: RunSettings,
    pub certificate: Option<OwnCertificate>,
    /// The runtime's options. A daemon replaces their `owner` with one that is unique to its node.
    pub runtime: levada_runtime::Options,
}

#[derive(Serialize, Deserialize)]
pub enum Mode {
    /// A daemon, which keeps its state on disk and rejoins by itself after a restart.
    Daemon(Joining),
    /// An agent that `run` or `dev` starts. They also clear its files away.
    Local(Membership),
}

/// The operator's settings for runs. None stands for the default.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RunSettings {
    pub max_runs: Option<u32>,
    pub history_age: Option<Duration>,
    pub history_bytes: Option<u64>,
    pub steps_bytes: Option<u64>,
    pub logs_bytes: Option<u64>,
    pub failures_bytes: Option<u64>,
    pub traces: TraceSettings,
    /// How long a daemon that is asked to stop may take to finish its work.
    pub stop_timeout: Option<Duration>,
    pub salvage_journal: bool,
}

impl RunSettings {
    pub(crate) fn retention(&self) -> levada_home::Retention {
        let age = self.history_age.unwrap_or(Duration::from_secs(7 * 24 * 3600));
        levada_home::Retention { age, bytes: self.history_bytes.unwrap_or(1 << 30) }
    }

    pub(crate) fn step_log_limits(&self) -> levada_steplog::Limits {
        let sizes = [self.steps_bytes, self.logs_bytes, self.failures_bytes];
        let [steps_bytes, logs_bytes, failures_bytes] =
            sizes.map(|bytes| bytes.unwrap_or(256 << 20));
        levada_steplog::Limits {
            steps_bytes,
            logs_bytes,
            failures_bytes,
            age: self.retention().age,
        }
    }

    pub(crate) fn max_runs(&self) -> usize {
        self.max_runs.unwrap_or(10_000) as usize
    }

    pub(crate) fn stop_timeout(&self) -> Duration {
        self.stop_timeout.unwrap_or(Duration::from_secs(60))
    }
}
