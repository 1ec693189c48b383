//! `controller` and `agent`. Each option may also be in a TOML file.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use levada_agent::{Allowance, Joining, Life, RunSettings, TraceSettings};
use levada_controller::{ADMIN_TOKEN_FILE, Controller, Tuning};
use levada_net::tls::OwnCertificate;
use levada_proto::cluster::url;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Usage;
use crate::client::{token_from_env, web_url};
use crate::local::Runtime;
use crate::logging;
use crate::signals::Signals;

const A_SIZE: &str = "a size such as 512Mi or 8Gi";
const SHORTEST_CERTIFICATE: Duration = Duration::from_secs(3);
const LONGEST: Duration = Duration::from_secs(3650 * 24 * 3600);

#[derive(clap::Args, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ControllerArguments {
    /// Where it keeps the cluster's state
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The address for both HTTP and QUIC
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// The address at which others reach it, if --listen does not say
    #[arg(long, value_name = "IP")]
    advertise: Option<IpAddr>,
    /// Read metrics from this Prometheus, and not from the agents
    #[arg(long, value_name = "URL")]
    prometheus: Option<String>,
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

#[derive(clap::Args, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AgentArguments {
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
    /// For its instances and its store [default: the machine's]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// The most instances [default: 8 a core, at least 64]
    #[arg(long, value_name = "N")]
    slots: Option<std::num::NonZeroU32>,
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
    #[arg(long)]
    #[serde(default)]
    no_probes: bool,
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
    #[arg(long)]
    #[serde(default)]
    salvage_journal: bool,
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

pub async fn controller(flags: ControllerArguments) -> Result<()> {
    let file: ControllerArguments = read_config(flags.config.as_deref())?;
    logging::start(
        flags.log_format.or(file.log_format).unwrap_or_default(),
        flags.log_level.or(file.log_level).unwrap_or_default(),
    );
    let data_dir = required("data-dir", flags.data_dir.or(file.data_dir))?;
    let duration = |name, text, least: Duration| {
        let what = format!("a duration from {least:?} to 3650d");
        parse(name, text, &what, |text| {
            levada_workflow::parse_duration(text).filter(|d| (least..=LONGEST).contains(d))
        })
    };
    let lifetime = flags.certificate_lifetime.or(file.certificate_lifetime);
    let lifetime = duration("certificate-lifetime", lifetime, SHORTEST_CERTIFICATE)?;
    let cooling_off =
        duration("cooling-off", flags.cooling_off.or(file.cooling_off), Duration::ZERO)?;
    let prometheus = flags.prometheus.or(file.prometheus);
    let usual = Tuning::default();
    let options = levada_controller::Options {
        data_dir: data_dir.clone(),
        durable: true,
        listen: listen(flags.listen.or(file.listen))?,
        advertise: flags.advertise.or(file.advertise),
        admin_token: token_from_env(),
        prometheus: parse(
            "prometheus",
            prometheus,
            "a URL such as http://localhost:9090",
            web_url,
        )?,
        certificate: own_certificate(
            flags.tls_cert.or(file.tls_cert),
            flags.tls_key.or(file.tls_key),
        )?,
        tuning: Tuning {
            certificate_lifetime: lifetime.unwrap_or(usual.certificate_lifetime),
            cooling_off: cooling_off.unwrap_or(usual.cooling_off),
        },
    };
    let mut signals = Signals::catch()?;
    let controller = Controller::start(options).await?;
    let url = controller.cluster().controller.map(url).unwrap_or_default();
    let token_file = data_dir.join(ADMIN_TOKEN_FILE);
    if token_file.exists() {
        tracing::info!("to use it: levada login {url} < {}", token_file.display());
    }
    tracing::info!("the controller is at {url}");
    _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    signals.next().await;
    Ok(())
}

pub fn agent(flags: AgentArguments) -> Result<()> {
    let file: AgentArguments = read_config(flags.config.as_deref())?;
    logging::start(
        flags.log_format.or(file.log_format).unwrap_or_default(),
        flags.log_level.or(file.log_level).unwrap_or_default(),
    );
    let (allowance, runs) = (flags.allowance(&file)?, flags.run_settings(&file)?);
    let data_dir = std::path::absolute(required("data-dir", flags.data_dir.or(file.data_dir))?)?;
    let runtime = flags.runtime.or(file.runtime).unwrap_or(Runtime::Containerd);
    let options = levada_agent::Options {
        life: Life::Daemon(Joining {
            token: flags.join.or(file.join),
            name: flags.name.or(file.name),
        }),
        kept_dir: Some(data_dir.clone()),
        data_dir,
        listen: listen(flags.listen.or(file.listen))?,
        advertise: flags.advertise.or(file.advertise),
        allowance,
        runs,
        certificate: own_certificate(
            flags.tls_cert.or(file.tls_cert),
            flags.tls_key.or(file.tls_key),
        )?,
        runtime: runtime.options("levada".to_owned()),
    };
    // They can be caught only once the agent's runtime is up.
    let mut signals = None;
    let stop = async || match signals.get_or_insert_with(Signals::catch) {
        Ok(signals) => _ = signals.next().await,
        Err(error) => tracing::error!("cannot catch signals: {error}"),
    };
    Ok(levada_agent::run(options, stop)?)
}

impl AgentArguments {
    /// For the agents of `run` and `dev`.
    pub fn settings_in(config: Option<&Path>) -> Result<(Allowance, RunSettings), Usage> {
        let (flags, file) = (Self::default(), read_config(config)?);
        Ok((flags.allowance(&file)?, flags.run_settings(&file)?))
    }

    fn run_settings(&self, file: &Self) -> Result<RunSettings, Usage> {
        let duration = |name, of: fn(&Self) -> &Option<String>| {
            let text = of(self).clone().or(of(file).clone());
            parse(name, text, "a duration such as 30s or 7d", levada_workflow::parse_duration)
        };
        let history_size = self.history_size.clone().or(file.history_size.clone());
        let endpoint = self.otlp_endpoint.clone().or(file.otlp_endpoint.clone());
        let endpoint =
            parse("otlp-endpoint", endpoint, "a URL such as http://localhost:4318", web_url)?;
        let share = self.otlp_sample.or(file.otlp_sample);
        if share.is_some_and(|share| !(0.0..=1.0).contains(&share)) {
            return Err(Usage("--otlp-sample must be from 0 to 1".into()));
        }
        Ok(RunSettings {
            max_runs: self.max_runs.or(file.max_runs).map(u32::from),
            history_age: duration("history-age", |given| &given.history_age)?,
            history_bytes: parse(
                "history-size",
                history_size,
                A_SIZE,
                levada_workflow::parse_size,
            )?,
            steps_bytes: self.size(file, "steps-size", |given| &given.steps_size)?,
            logs_bytes: self.size(file, "logs-size", |given| &given.logs_size)?,
            traces: TraceSettings { endpoint: endpoint.map(String::from), share },
            stop_timeout: duration("stop-timeout", |given| &given.stop_timeout)?,
            salvage_journal: self.salvage_journal || file.salvage_journal,
        })
    }

    /// Which may be 0.
    fn size(
        &self,
        file: &Self,
        name: &str,
        of: fn(&Self) -> &Option<String>,
    ) -> Result<Option<u64>, Usage> {
        let read =
            |text: &str| if text == "0" { Some(0) } else { levada_workflow::parse_size(text) };
        parse(name, of(self).clone().or(of(file).clone()), A_SIZE, read)
    }

    fn allowance(&self, file: &Self) -> Result<Allowance, Usage> {
        Ok(Allowance {
            slots: self.slots.or(file.slots).map(u32::from),
            memory_bytes: self.size(file, "memory", |given| &given.memory)?,
            store_floor_bytes: self.size(file, "store-floor", |given| &given.store_floor)?,
            spill_limit_bytes: self.size(file, "spill-limit", |given| &given.spill_limit)?,
            remote_store: self.remote_store.clone().or(file.remote_store.clone()),
            reclaim_after: self.reclaim_after.or(file.reclaim_after),
            no_probes: self.no_probes || file.no_probes,
        })
    }
}

fn own_certificate(
    chain: Option<PathBuf>,
    key: Option<PathBuf>,
) -> Result<Option<OwnCertificate>, Usage> {
    if chain.is_none() && key.is_none() {
        return Ok(None);
    }
    Ok(Some(OwnCertificate { chain: required("tls-cert", chain)?, key: required("tls-key", key)? }))
}

fn read_config<T: Default + DeserializeOwned>(path: Option<&Path>) -> Result<T, Usage> {
    let Some(path) = path else { return Ok(T::default()) };
    let text = std::fs::read_to_string(path)
        .map_err(|error| Usage(format!("cannot read {}: {error}", path.display())))?;
    toml::from_str(&text)
        .map_err(|error| Usage(format!("{}: {}", path.display(), error.to_string().trim_end())))
}

fn required<T>(name: &str, value: Option<T>) -> Result<T, Usage> {
    value.ok_or_else(|| {
        Usage(format!("give --{name}, or `{}` in a --config file", name.replace('-', "_")))
    })
}

fn listen(text: Option<String>) -> Result<SocketAddr, Usage> {
    let resolve = |text: &str| text.to_socket_addrs().ok()?.next();
    required("listen", parse("listen", text, "an address such as 10.0.0.1:7400", resolve)?)
}

fn parse<T>(
    name: &str,
    text: Option<String>,
    what: &str,
    read: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, Usage> {
    text.map(|text| {
        read(&text).ok_or_else(|| Usage(format!("--{name} must be {what}, not `{text}`")))
    })
    .transpose()
}
