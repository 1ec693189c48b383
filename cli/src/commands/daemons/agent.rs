//! `agent`.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::ArgMatches;
use levada_agent::{
    Allowance, DeviceSettings, Equipment, Joining, Mode, RunSettings, TraceSettings, VolumeSettings,
};
use levada_proto::Pattern;
use levada_workflow::{parse_duration, parse_size};
use serde::Deserialize;

use super::options::{listen, merged, own_certificate, parse, read_config, required};
use crate::client::web_url;
use crate::commands::Usage;
use crate::local::Runtime;
use crate::logging;
use crate::signals::Signals;

const A_SIZE: &str = "a size such as 512Mi or 8Gi";

#[derive(clap::Args, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Arguments {
    /// Where it keeps its membership, its runs and the workflows' code
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The address for both HTTP and QUIC
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// The address at which others reach it, if --listen does not say
    #[arg(long, value_name = "IP")]
    advertise: Option<IpAddr>,
    /// From `levada token create --role join`; needed once
    #[arg(long, value_name = "TOKEN")]
    join: Option<String>,
    /// The node's name, when it joins [default: the host's]
    #[arg(long)]
    name: Option<String>,
    /// What functions run in [default: containerd]
    #[arg(long, value_enum)]
    runtime: Option<Runtime>,
    /// Workflows whose containers may have `network: host`, such as legacy-* [default: none]
    #[arg(long, value_name = "PATTERN")]
    host_network: Option<Vec<String>>,
    #[arg(skip)]
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[arg(skip)]
    #[serde(default)]
    volumes: BTreeMap<String, VolumeSettings>,
    #[arg(skip)]
    #[serde(default)]
    devices: BTreeMap<String, DeviceSettings>,
    #[arg(skip)]
    cdi_dirs: Option<Vec<PathBuf>>,
    /// For its instances and its store [default: the machine's]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// The most instances [default: 8 a core, at least 64]
    #[arg(long, value_name = "N")]
    slots: Option<std::num::NonZeroU32>,
    /// The most threads that drive runs, up to 64 [default: half the cores, at most 16]
    #[arg(long, value_name = "N")]
    threads: Option<u32>,
    /// The store's memory before any is reclaimed [default: a 16th of --memory]
    #[arg(long, value_name = "SIZE")]
    store_floor: Option<String>,
    /// The most that the store may keep on disk [default: what the disk holds]
    #[arg(long, value_name = "SIZE")]
    spill_limit: Option<String>,
    /// Where values go that fit neither memory nor disk; the AWS_ variables give the rest
    #[arg(long, value_name = "s3://BUCKET/PREFIX")]
    remote_store: Option<String>,
    /// Lower instances' limits after this many calls of their function; 0 is never [default: 20]
    #[arg(long, value_name = "CALLS")]
    reclaim_after: Option<u32>,
    /// Measure memory from cgroup files, and load no eBPF
    #[arg(long, num_args = 0, default_missing_value = "true")]
    no_probes: Option<bool>,
    /// The most runs under way that it is home to; more get 429 [default: 10000]
    #[arg(long, value_name = "N")]
    max_runs: Option<std::num::NonZeroU32>,
    /// How long ended runs are kept [default: 7d]
    #[arg(long, value_name = "DURATION")]
    history_age: Option<String>,
    /// How much of them is kept [default: 1Gi]
    #[arg(long, value_name = "SIZE")]
    history_size: Option<String>,
    /// How much it keeps of the records of steps; 0 is none [default: 256Mi]
    #[arg(long, value_name = "SIZE")]
    steps_size: Option<String>,
    /// How much it keeps of what functions print; 0 is none [default: 256Mi]
    #[arg(long, value_name = "SIZE")]
    logs_size: Option<String>,
    /// How much it keeps of the arguments and traces of failed attempts; 0 is none [default: 256Mi]
    #[arg(long, value_name = "SIZE")]
    failures_size: Option<String>,
    /// Send traces to this OpenTelemetry collector, by OTLP over HTTP
    #[arg(long, value_name = "URL")]
    otlp_endpoint: Option<String>,
    /// The share of runs to trace, of those with no traceparent [default: 1]
    #[arg(long, value_name = "SHARE")]
    otlp_sample: Option<f64>,
    /// How long it may take to finish its work when asked to stop [default: 60s]
    #[arg(long, value_name = "DURATION")]
    stop_timeout: Option<String>,
    /// Start even if the journal is damaged, and lose what cannot be read
    #[arg(long, num_args = 0, default_missing_value = "true")]
    salvage_journal: Option<bool>,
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
    /// A TOML file of these options, with _ for -, and of its labels, volumes and devices
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
}

pub fn execute(arguments: &Arguments, flags: &ArgMatches) -> Result<()> {
    let given: Arguments = merged(arguments.config.as_deref(), flags)?;
    logging::start(given.log_format.unwrap_or_default(), given.log_level.unwrap_or_default());
    let (allowance, runs) = (given.allowance()?, given.run_settings()?);
    let data_dir = std::path::absolute(required("data-dir", given.data_dir)?)?;
    let runtime = given.runtime.unwrap_or(Runtime::Containerd);
    let hidden_variables = own_credentials(given.remote_store.is_some());
    let options = levada_agent::Options {
        mode: Mode::Daemon(Joining { token: given.join, name: given.name }),
        kept_dir: Some(data_dir.clone()),
        data_dir,
        listen: listen(given.listen)?,
        advertise: given.advertise,
        allowance,
        runs,
        certificate: own_certificate(given.tls_cert, given.tls_key)?,
        runtime: levada_runtime::Options {
            hidden_variables,
            ..runtime.options("levada".to_owned())
        },
    };
    // Signals can be caught only once the agent's tokio runtime is up.
    let mut signals = None;
    let stop = async || match signals.get_or_insert_with(Signals::catch) {
        Ok(signals) => _ = signals.next().await,
        Err(error) => tracing::error!("cannot catch signals: {error}"),
    };
    Ok(levada_agent::run(options, stop)?)
}

/// Reads the settings that the agents of `run` and `dev` take from a `--config` file.
pub fn settings_in(config: Option<&Path>) -> Result<(Allowance, RunSettings), Usage> {
    let given: Arguments = read_config(config)?;
    let host_network = given.host_network.clone().or(Some(vec!["*".into()]));
    let given = Arguments { host_network, ..given };
    Ok((given.allowance()?, given.run_settings()?))
}

impl Arguments {
    fn run_settings(&self) -> Result<RunSettings, Usage> {
        let a_url = "a URL such as http://localhost:4318";
        let endpoint = parse("otlp-endpoint", self.otlp_endpoint.clone(), a_url, web_url)?;
        if self.otlp_sample.is_some_and(|share| !(0.0..=1.0).contains(&share)) {
            return Err(Usage("--otlp-sample must be from 0 to 1".into()));
        }
        Ok(RunSettings {
            max_runs: self.max_runs.map(u32::from),
            history_age: duration("history-age", &self.history_age)?,
            history_bytes: parse("history-size", self.history_size.clone(), A_SIZE, parse_size)?,
            failures_bytes: size_or_zero("failures-size", &self.failures_size)?,
            steps_bytes: size_or_zero("steps-size", &self.steps_size)?,
            logs_bytes: size_or_zero("logs-size", &self.logs_size)?,
            traces: TraceSettings { endpoint: endpoint.map(String::from), share: self.otlp_sample },
            stop_timeout: duration("stop-timeout", &self.stop_timeout)?,
            salvage_journal: self.salvage_journal.unwrap_or_default(),
        })
    }

    fn allowance(&self) -> Result<Allowance, Usage> {
        let pattern = |text: &String| {
            Pattern::new(text).map_err(|why| Usage(format!("--host-network has `{text}`: {why}")))
        };
        let equipment = Equipment {
            labels: self.labels.clone(),
            volumes: self.volumes.clone(),
            devices: self.devices.clone(),
            cdi_dirs: self.cdi_dirs.clone(),
            host_network: self
                .host_network
                .iter()
                .flatten()
                .map(pattern)
                .collect::<Result<_, _>>()?,
        };
        equipment.check().map_err(|why| Usage(format!("in the --config file, {why}")))?;
        Ok(Allowance {
            threads: self.threads.map(threads).transpose()?,
            equipment,
            package_cache: None,
            slots: self.slots.map(u32::from),
            memory_bytes: size_or_zero("memory", &self.memory)?,
            store_floor_bytes: size_or_zero("store-floor", &self.store_floor)?,
            spill_limit_bytes: size_or_zero("spill-limit", &self.spill_limit)?,
            remote_store: self.remote_store.clone(),
            reclaim_after: self.reclaim_after,
            no_probes: self.no_probes.unwrap_or_default(),
        })
    }
}

fn threads(count: u32) -> Result<u8, Usage> {
    let most = levada_proto::ShardId::LIMIT;
    let allowed = u8::try_from(count).ok().filter(|count| (1..=most).contains(&(*count).into()));
    allowed.ok_or_else(|| Usage(format!("--threads must be from 1 to {most}, not {count}")))
}

fn duration(name: &str, text: &Option<String>) -> Result<Option<Duration>, Usage> {
    parse(name, text.clone(), "a duration such as 30s or 7d", parse_duration)
}

fn size_or_zero(name: &str, text: &Option<String>) -> Result<Option<u64>, Usage> {
    parse(name, text.clone(), A_SIZE, |text| if text == "0" { Some(0) } else { parse_size(text) })
}

/// Returns the names of the variables with which the agent itself reaches other services.
fn own_credentials(has_remote_store: bool) -> Vec<String> {
    let is_own = |name: &String| {
        ["DOCKER_CONFIG", "CREDENTIALS_DIRECTORY", "NOTIFY_SOCKET"].contains(&name.as_str())
            || name.starts_with("OTEL_EXPORTER_OTLP_")
            || has_remote_store && name.starts_with("AWS_")
    };
    std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(is_own).collect()
}
