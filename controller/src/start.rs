//! Opens the data folder, and sets the controller's tasks going.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use levada_net::tls::{Admit, CONTROLLER_NAME, Credentials, OwnCertificate};
use levada_net::{link, token};
use levada_proto::cluster::Stage;
use levada_proto::control::Identity;
use levada_system::stored;
use rcgen::KeyPair;
use tokio::sync::{Notify, Semaphore, watch};

use crate::audit::AuditLog;
use crate::authority::Authority;
use crate::controller::Controller;
use crate::draining::Drainer;
use crate::error::Error;
use crate::feedback::{Meter, Prometheus, Source, Usage};
use crate::handle::ClusterHandle;
use crate::http;
use crate::ledger::{Ledger, plans_dir};
use crate::link::Links;
use crate::members::Members;
use crate::metrics::Metrics;
use crate::packs::Packs;
use crate::planner::Planner;
use crate::restore::{self, REVISION_GAP};
use crate::review::Reviewer;
use crate::secrets::{self, Secrets};
use crate::sessions::Session;
use crate::state::State;
use crate::versions::Versions;

/// The file in the data folder that has the first admin token, if the controller made that itself.
pub const ADMIN_TOKEN_FILE: &str = "admin-token";

const PLAN_TRANSFERS: usize = 8;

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

impl Controller {
    /// Opens the data folder, builds the controller's parts and starts their tasks.
    pub async fn start(options: Options) -> Result<Self, Error> {
        let Options { data_dir, durable, is_local, tuning, .. } = options;
        let file = data_dir.join("controller.json");
        let is_restored = restore::is_copy(&file);
        let lock = stored::lock(&data_dir)?;
        let packs = Arc::new(Packs::open(data_dir.join("packs"))?);
        let audit = AuditLog::open(data_dir.join("audit"))?;
        let (tcp, udp) = link::bind(options.listen)?;
        let address = link::advertised(tcp.local_addr()?, options.advertise, None)?;
        let mut state = match stored::load(&file)? {
            Some(state) => state,
            None => first_state(durable.then_some(&data_dir), options.admin_token)?,
        };
        resume(&mut state, address, is_restored);
        state.load_plans(&plans_dir(&file));
        let authority = state.authority.clone();
        let sealer = secrets::sealer(durable.then_some(&data_dir), &state)?;
        let sessions = state.cluster.members.iter().map(|member| (member.id, Session::new(None)));
        let sessions = watch::Sender::new(sessions.collect());
        let ledger = Arc::new(Ledger::new(durable.then_some(file), state, lock));
        let cluster = ClusterHandle { ledger, sessions };

        let members =
            Members { cluster: cluster.clone(), certificate_lifetime: tuning.certificate_lifetime };
        let credentials = keep_certified(authority, address.ip(), &members)?;
        credentials.serve_operator_certificate(options.certificate, address.ip())?;
        let endpoint = link::endpoint(udp, &credentials, Admit::Applicants)?;
        cluster.ledger.change(|_| Ok(())).await?;

        let metrics = Arc::new(Metrics::new().map_err(io::Error::other)?);
        let (usage, arrivals) = (Arc::<Usage>::default(), Arc::<Notify>::default());
        let planner = Arc::new(Planner::new(
            cluster.clone(),
            packs.clone(),
            usage.clone(),
            metrics.repartitions.clone(),
            tuning.cooling_off,
        ));
        let versions = Arc::new(Versions {
            cluster: cluster.clone(),
            packs: packs.clone(),
            planner: planner.clone(),
        });
        let secrets = Arc::new(Secrets { cluster: cluster.clone(), packs: packs.clone(), sealer });
        let meter = Meter {
            cluster: cluster.clone(),
            source: Source::new(options.prometheus)?,
            usage: usage.clone(),
            is_up: metrics.measuring.clone(),
        };
        let routes = http::routes(http::Parts {
            cluster: cluster.clone(),
            versions: versions.clone(),
            secrets: secrets.clone(),
            drainer: Arc::new(Drainer { cluster: cluster.clone(), is_local }),
            audit: audit.clone(),
            usage,
            metrics,
        });
        let links = Arc::new(Links {
            cluster: cluster.clone(),
            members: members.clone(),
            packs,
            secrets: secrets.clone(),
            audit,
            routes: routes.clone(),
            arrivals: arrivals.clone(),
            plan_transfers: Semaphore::new(PLAN_TRANSFERS),
        });
        let reviewer = Reviewer {
            cluster: cluster.clone(),
            planner: planner.clone(),
            versions: versions.clone(),
            arrivals,
        };

        let tcp = tokio::net::TcpListener::from_std(tcp)?;
        tokio::spawn(levada_api::serve(tcp, credentials, routes, Default::default()));
        tokio::spawn(links.accept_all(endpoint));
        tokio::spawn(meter.run(move |round| planner.take_round(round)));
        tokio::spawn(reviewer.run());
        Ok(Self { cluster, members, versions, secrets })
    }
}

/// Prepares a stored state for this start of the controller.
fn resume(state: &mut State, address: SocketAddr, is_restored: bool) {
    state.migrate();
    state.cluster.controller = Some(address);
    // Agents may have seen revisions that were never saved, or that this backup lacks. Revisions
    // name plans, so none may be used twice.
    let by_clock = (UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64) << 20;
    state.cluster.revision = by_clock.max(state.cluster.revision + REVISION_GAP);
    if is_restored {
        tracing::info!("the data folder is a copy, so the agents will say what it lacks");
        state.begin_restore(|_| false);
    }
    state.cluster.measuring_problem = None;
    state.cluster.deployments.retain(|deployment| deployment.stage != Stage::Preparing);
    // Agents have kept running meanwhile. Each counts as up until it has had time to report.
    state.cluster.members.iter_mut().for_each(|member| member.up = true);
}

/// Issues the controller's own certificate, and starts the task that renews it.
fn keep_certified(
    authority: Authority,
    address: IpAddr,
    members: &Members,
) -> Result<Arc<Credentials>, Error> {
    let (key, root) = (KeyPair::from_pem(&authority.controller_key_pem)?, authority.root.clone());
    let (private_key, lifetime) = (key.serialize_der(), members.certificate_lifetime);
    let certify = move || authority.issue(CONTROLLER_NAME, address, key.public_key_raw(), lifetime);
    let identity = Identity { root, certificate: certify()?, key: private_key };
    let credentials = Credentials::new(&identity).map_err(io::Error::other)?;
    let (mut renewals, renewed) = (members.renewals(), credentials.clone());
    tokio::spawn(async move {
        loop {
            renewals.tick().await;
            match certify() {
                Ok(certificate) => renewed.renew(certificate),
                Err(error) => tracing::error!("cannot renew the certificate: {error}"),
            }
        }
    });
    Ok(credentials)
}

/// Makes a new cluster. Writes its root certificate to `files`, and its token if that is made here.
fn first_state(files: Option<&Path>, admin_token: Option<String>) -> Result<State, Error> {
    let authority = Authority::generate()?;
    let made = token::mint(authority.pin(), None);
    if let Some(dir) = files {
        stored::replace(&dir.join("ca.pem"), authority.root_pem.as_bytes())?;
        if admin_token.is_none() {
            stored::replace(&dir.join(ADMIN_TOKEN_FILE), format!("{made}\n").as_bytes())?;
        }
    }
    Ok(State::new(authority, &admin_token.unwrap_or(made)))
}
