//! `controller`.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::ArgMatches;
use levada_controller::{
    ADMIN_TOKEN_FILE, Candidate, Controller, DatabaseOptions, Prometheus, Tuning,
};
use levada_proto::cluster::url;
use serde::Deserialize;

use super::options::{listen, merged, own_certificate, parse, required};
use crate::client::{token_from_env, web_url};
use crate::commands::Usage;
use crate::logging;
use crate::signals::Signals;

const SHORTEST_CERTIFICATE: Duration = Duration::from_secs(3);
const LONGEST: Duration = Duration::from_secs(3650 * 24 * 3600);

#[derive(clap::Args, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Arguments {
    /// Where it keeps the cluster's state
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The address for both HTTP and QUIC
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// The address at which others reach it, if --listen does not say
    #[arg(long, value_name = "IP")]
    advertise: Option<IpAddr>,
    /// Keep the cluster and its runs in this PostgreSQL database, and move in what it has so far
    #[arg(
        long,
        value_name = "postgres://USER:PASSWORD@HOST/NAME",
        env = "LEVADA_DATABASE",
        hide_env_values = true
    )]
    database: Option<String>,
    /// For a further controller, from `levada token create --role controller`; needed once
    #[arg(long, value_name = "TOKEN")]
    join: Option<String>,
    /// How much of the ended runs the database keeps [default: 1Gi a node, at least 16Gi]
    #[arg(long, value_name = "SIZE")]
    history_size: Option<String>,
    /// Read metrics from this Prometheus, and not from the agents
    #[arg(long, value_name = "URL")]
    prometheus: Option<String>,
    /// A file with a bearer token for it
    #[arg(long, value_name = "FILE")]
    prometheus_token_file: Option<PathBuf>,
    /// The authority of its certificate, in PEM [default: the host's]
    #[arg(long, value_name = "FILE")]
    prometheus_ca: Option<PathBuf>,
    /// After a new plan, how long a regression waits for the next [default: 15s]
    #[arg(long, value_name = "DURATION")]
    cooling_off: Option<String>,
    /// How long members' certificates last [default: 30d]
    #[arg(long, value_name = "DURATION")]
    certificate_lifetime: Option<String>,
    /// Your own certificate for HTTPS, with its chain, in PEM
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Of its own log, on stderr [default: text]
    #[arg(long, value_enum, value_name = "FORMAT")]
    log_format: Option<logging::Format>,
    /// The least that it logs [default: info]
    #[arg(long, value_enum, value_name = "LEVEL")]
    log_level: Option<logging::Level>,
    /// A TOML file of these options, with _ for -
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
}

pub async fn execute(arguments: Arguments, flags: &ArgMatches) -> Result<()> {
    let given: Arguments = merged(arguments.config.as_deref(), flags)?;
    logging::start(given.log_format.unwrap_or_default(), given.log_level.unwrap_or_default());
    let data_dir = required("data-dir", given.data_dir)?;
    let duration = |name, text, least: Duration| {
        let what = format!("a duration from {least:?} to 3650d");
        parse(name, text, &what, |text| {
            levada_workflow::parse_duration(text).filter(|d| (least..=LONGEST).contains(d))
        })
    };
    let lifetime =
        duration("certificate-lifetime", given.certificate_lifetime, SHORTEST_CERTIFICATE)?;
    let cooling_off = duration("cooling-off", given.cooling_off, Duration::ZERO)?;
    let a_url = "a URL such as http://localhost:9090";
    let prometheus = parse("prometheus", given.prometheus, a_url, web_url)?;
    let (token_file, ca_file) = (given.prometheus_token_file, given.prometheus_ca);
    if token_file.is_some() || ca_file.is_some() {
        required("prometheus", prometheus.as_ref())?;
    }
    let usual = Tuning::default();
    let options = levada_controller::Options {
        is_local: false,
        data_dir: data_dir.clone(),
        durable: true,
        listen: listen(given.listen)?,
        advertise: given.advertise,
        admin_token: token_from_env(),
        prometheus: prometheus.map(|url| Prometheus { url, token_file, ca_file }),
        certificate: own_certificate(given.tls_cert, given.tls_key)?,
        tuning: Tuning {
            certificate_lifetime: lifetime.unwrap_or(usual.certificate_lifetime),
            cooling_off: cooling_off.unwrap_or(usual.cooling_off),
        },
    };
    let address =
        given.database.filter(|url| !url.is_empty()).as_deref().map(levada_database::address_of);
    let database = DatabaseOptions {
        address: address.transpose().map_err(|why| Usage(format!("--database: {why}")))?,
        join: given.join.filter(|token| !token.trim().is_empty()),
        history_bytes: parse(
            "history-size",
            given.history_size,
            "a size such as 100Gi",
            levada_workflow::parse_size,
        )?,
    };
    let mut signals = Signals::catch()?;
    if database.apply_to(&data_dir) {
        let candidate = tokio::select! {
            started = Candidate::start(options, database) => started?,
            _ = signals.next() => return Ok(()),
        };
        announce(candidate.address, &data_dir);
        signals.next().await;
        candidate.stop().await;
    } else {
        if database.history_bytes.is_some() {
            required("database", None::<()>)?;
        }
        let controller = Controller::start(options).await?;
        controller.cluster().controller.inspect(|address| announce(*address, &data_dir));
        signals.next().await;
    }
    Ok(())
}

fn announce(address: SocketAddr, data_dir: &Path) {
    let (url, token_file) = (url(address), data_dir.join(ADMIN_TOKEN_FILE));
    if token_file.exists() {
        tracing::info!("to use it: levada login {url} < {}", token_file.display());
    }
    tracing::info!("the controller is at {url}");
    _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
}
