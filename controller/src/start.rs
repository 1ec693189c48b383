//! Opens the data folder, and sets the controller's tasks going.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use levada_net::tls::{Admit, CONTROLLER_NAME, Credentials, OwnCertificate};
use levada_net::{link, token};
use levada_proto::cluster::{Cluster, Stage};
use levada_proto::control::Identity;
use levada_proto::{Role, Token};
use levada_system::stored;
use rcgen::KeyPair;
use tokio::sync::watch;

use crate::authority::Authority;
use crate::feedback::Source;
use crate::ledger::{Ledger, State};
use crate::members::Session;
use crate::metrics::Metrics;
use crate::restore::{self, REVISION_GAP};
use crate::{Controller, Error, http, secrets};

/// In the data folder, if the controller made the first admin token itself.
pub const ADMIN_TOKEN_FILE: &str = "admin-token";

const REVIEW_INTERVAL: Duration = Duration::from_millis(250);

pub struct Options {
    pub data_dir: PathBuf,
    /// False for a cluster that will never start again.
    pub durable: bool,
    pub listen: SocketAddr,
    /// Where others reach it, if `listen` does not say.
    pub advertise: Option<IpAddr>,
    /// Used at the first start alone.
    pub admin_token: Option<String>,
    pub prometheus: Option<reqwest::Url>,
    pub certificate: Option<OwnCertificate>,
    pub tuning: Tuning,
}

#[derive(Clone, Copy)]
pub struct Tuning {
    pub certificate_lifetime: Duration,
    /// After a new plan, how long a regression must wait for the next.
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
    pub async fn start(options: Options) -> Result<Arc<Self>, Error> {
        let Options {
            data_dir,
            durable,
            listen,
            advertise,
            admin_token,
            prometheus,
            certificate,
            tuning,
        } = options;
        let file = data_dir.join("controller.json");
        let is_restored = restore::is_copy(&file);
        let lock = stored::lock(&data_dir)?;
        // Made now, so that a backup always finds it.
        let packs_dir = data_dir.join("packs");
        std::fs::create_dir_all(&packs_dir).map_err(stored::at("create", &packs_dir))?;
        let (tcp, udp) = link::bind(listen)?;
        let address = link::advertised(tcp.local_addr()?, advertise, None)?;
        let mut state = match stored::load(&file)? {
            Some(state) => state,
            None => first_state(durable.then_some(&data_dir), admin_token)?,
        };
        state.migrate();
        state.cluster.controller = Some(address);
        // Agents may have seen revisions that were never saved, or that this backup lacks. Plans are
        // named by them, so none may come again.
        let by_clock = (UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64) << 20;
        state.cluster.revision = by_clock.max(state.cluster.revision + REVISION_GAP);
        if is_restored {
            tracing::info!("the data folder is a copy, so the agents will say what it lacks");
            state.begin_restore(|_| false);
        }
        state.cluster.measuring_problem = None;
        state.cluster.deployments.retain(|deployment| deployment.stage != Stage::Preparing);
        // Agents have run on meanwhile. Each is taken for alive until it has had time to say so.
        state.cluster.members.iter_mut().for_each(|member| member.up = true);
        let sessions =
            state.cluster.members.iter().map(|member| (member.id, Session::new(None))).collect();

        let (authority, lifetime) = (state.authority.clone(), tuning.certificate_lifetime);
        let key = KeyPair::from_pem(&authority.controller_key_pem)?;
        let identity = Identity {
            root: authority.root.clone(),
            certificate: Vec::new(),
            key: key.serialize_der(),
        };
        let certify =
            move || authority.issue(CONTROLLER_NAME, address.ip(), key.public_key_raw(), lifetime);
        let credentials = Credentials::new(&Identity { certificate: certify()?, ..identity })
            .map_err(io::Error::other)?;
        credentials.show_also(certificate, address.ip())?;
        let endpoint = link::endpoint(udp, &credentials, Admit::Applicants)?;

        let controller = Arc::new(Self {
            sealer: secrets::sealer(durable.then_some(&data_dir), &state)?,
            ledger: Ledger::new(durable.then_some(file), state),
            arrivals: Default::default(),
            sessions: watch::Sender::new(sessions),
            tended: Default::default(),
            waiting: Default::default(),
            is_local: false.into(),
            peaks: Default::default(),
            busy: Default::default(),
            packs_dir,
            pack_use: Default::default(),
            metrics: Metrics::new().map_err(io::Error::other)?,
            certificate_lifetime: lifetime,
            cooling_off: tuning.cooling_off,
            _lock: lock,
        });
        controller.ledger.change(|_| Ok(())).await?;
        let routes = http::routes(&controller);
        tokio::spawn(levada_api::serve(
            tokio::net::TcpListener::from_std(tcp)?,
            credentials.clone(),
            routes.clone(),
            Default::default(),
        ));
        tokio::spawn(controller.clone().accept_all(endpoint, routes));
        tokio::spawn(controller.clone().measure_forever(Source::new(prometheus)?));
        tokio::spawn(controller.clone().review_forever());
        let mut renewals = controller.renewals();
        tokio::spawn(async move {
            loop {
                renewals.tick().await;
                certify().map_or_else(
                    |error| tracing::error!("cannot renew the certificate: {error}"),
                    |new| credentials.renew(new),
                );
            }
        });
        Ok(controller)
    }

    async fn review_forever(self: Arc<Self>) {
        let mut complaint = None;
        loop {
            let problem = self.review().await.err().map(|error| error.to_string());
            if let Some(problem) = problem.as_ref().filter(|_| problem != complaint) {
                tracing::error!("{problem}");
            }
            complaint = problem;
            self.follow_nodes();
            // A node that has just connected is up at once; all else can wait for the next turn.
            _ = tokio::time::timeout(REVIEW_INTERVAL, self.arrivals.notified()).await;
        }
    }
}

/// `files` is where the operator finds the root certificate, and the token if it is made here.
fn first_state(files: Option<&Path>, admin_token: Option<String>) -> Result<State, Error> {
    let authority = Authority::generate()?;
    let made = token::mint(authority.pin(), None);
    if let Some(dir) = files {
        stored::replace(&dir.join("ca.pem"), authority.root_pem.as_bytes())?;
        if admin_token.is_none() {
            stored::replace(&dir.join(ADMIN_TOKEN_FILE), format!("{made}\n").as_bytes())?;
        }
    }
    let tokens = vec![Token::new(&admin_token.unwrap_or(made), Role::Admin)];
    let cluster = Cluster { id: levada_system::random_hex(6), tokens, ..Cluster::default() };
    Ok(State {
        authority,
        cluster,
        keys: BTreeMap::new(),
        next_node: 0,
        versions: BTreeMap::new(),
        sealed: BTreeMap::new(),
        drained: BTreeMap::new(),
        restored_at: 0,
        former_coordinators: BTreeMap::new(),
        lists_removed: true,
    })
}
