//! What a controller is started with.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use levada_net::tls::OwnCertificate;

use crate::feedback::Prometheus;

pub struct Options {
    pub data_dir: PathBuf,
    /// False for a cluster that will never start again.
    pub durable: bool,
    /// True for `run` and `dev`, which start their agents themselves.
    pub is_local: bool,
    pub listen: SocketAddr,
    /// The address at which others reach the controller, if `listen` does not say.
    pub advertise: Option<IpAddr>,
    /// The first admin token. Only the first start uses it.
    pub admin_token: Option<String>,
    pub prometheus: Option<Prometheus>,
    pub certificate: Option<OwnCertificate>,
    pub tuning: Tuning,
}

#[derive(Clone, Copy)]
pub struct Tuning {
    pub certificate_lifetime: Duration,
    /// How long after a new plan a regression must wait for the next plan.
    pub cooling_off: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            certificate_lifetime: Duration::from_secs(30 * 24 * 3600),
            cooling_off: Duration::from_secs(15),
        }
    }
}
