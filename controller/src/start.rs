//! Starts a controller that keeps the cluster in its data folder.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use levada_net::tls::{Admit, CONTROLLER_NAME, Credentials};
use levada_net::{link, token};
use levada_proto::cluster::Stage;
use levada_proto::control::Identity;
use levada_system::stored;
use rcgen::KeyPair;
use tokio::time::{Instant, interval_at};

use crate::audit::AuditLog;
use crate::authority::Authority;
use crate::controller::Controller;
use crate::error::Error;
use crate::ledger::{Ledger, Saving, plans_dir};
use crate::options::Options;
use crate::packs::Packs;
use crate::parts::{Foundation, Parts};
use crate::restore::{self, REVISION_GAP};
use crate::secrets;
use crate::sessions::Session;
use crate::state::State;

/// The file in the data folder that has the first admin token, if the controller made that itself.
pub const ADMIN_TOKEN_FILE: &str = "admin-token";
pub(crate) const STATE_FILE: &str = "controller.json";

impl Controller {
    /// Opens the data folder, builds the controller's parts and starts their tasks.
    pub async fn start(options: Options) -> Result<Self, Error> {
        let Options { data_dir, durable, .. } = &options;
        let (file, files) = (data_dir.join(STATE_FILE), durable.then_some(&**data_dir));
        let is_restored = restore::is_copy(&file);
        let lock = stored::lock(data_dir)?;
        let packs = Arc::new(Packs::open(data_dir.join("packs"), None)?);
        let audit = AuditLog::open(data_dir.join("audit"))?;
        let (tcp, udp) = link::bind(options.listen)?;
        let address = link::advertised(tcp.local_addr()?, options.advertise, None)?;
        let mut state = match stored::load(&file)? {
            Some(state) => state,
            None => first_state(files, options.admin_token.clone())?,
        };
        resume(&mut state, address, is_restored);
        // Agents have kept running meanwhile. Each counts as up until it has had time to report.
        state.cluster.members.iter_mut().for_each(|member| member.up = true);
        state.load_plans(&plans_dir(&file));
        let sealer = Arc::new(secrets::sealer(&secrets::key(files)?, &state));
        let credentials = keep_certified(state.authority.clone(), address.ip(), &options)?;
        let endpoint = link::endpoint(udp, &credentials, Admit::Applicants)?;

        let sessions = state.cluster.members.iter().map(|it| (it.id, Session::new(None))).collect();
        let saving = if *durable { Saving::File(file) } else { Saving::Nowhere };
        let ledger = Ledger::new(saving, state, Arc::new(lock));
        let foundation = Foundation { ledger, sessions, packs, audit, sealer, enrolment: None };
        let Parts { controller, routes, links } = Parts::start(foundation, &options).await?;
        let tcp = tokio::net::TcpListener::from_std(tcp)?;
        tokio::spawn(levada_api::serve(tcp, credentials, routes, Default::default()));
        tokio::spawn(async move {
            while let Some(incoming) = endpoint.accept().await {
                links.accept(incoming);
            }
        });
        Ok(controller)
    }
}

/// Prepares a stored state for a controller that begins to lead.
pub(crate) fn resume(state: &mut State, address: SocketAddr, is_restored: bool) {
    state.migrate();
    state.cluster.controller = Some(address);
    // Agents may have seen revisions that were never saved, or that this backup lacks. Revisions
    // name plans, so none may be used twice.
    let by_clock = (UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64) << 20;
    state.cluster.revision = by_clock.max(state.cluster.revision + REVISION_GAP);
    if is_restored {
        tracing::info!("the state is from a backup, so the agents will say what it lacks");
        state.begin_restore(|_| false);
    }
    state.cluster.measuring_problem = None;
    state.cluster.deployments.retain(|deployment| deployment.stage != Stage::Preparing);
}

/// Issues the controller's own certificate, and starts the task that renews it.
pub(crate) fn keep_certified(
    authority: Authority,
    address: IpAddr,
    options: &Options,
) -> Result<Arc<Credentials>, Error> {
    let (key, root) = (KeyPair::from_pem(&authority.controller_key_pem)?, authority.root.clone());
    let (private_key, lifetime) = (key.serialize_der(), options.tuning.certificate_lifetime);
    let certify = move || authority.issue(CONTROLLER_NAME, address, key.public_key_raw(), lifetime);
    let identity = Identity { root, certificate: certify()?, key: private_key };
    let credentials = Credentials::new(&identity).map_err(io::Error::other)?;
    credentials.serve_operator_certificate(options.certificate.clone(), address)?;
    let (period, renewed) = (lifetime / 3, credentials.clone());
    let mut renewals = interval_at(Instant::now() + period, period);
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
pub(crate) fn first_state(
    files: Option<&Path>,
    admin_token: Option<String>,
) -> Result<State, Error> {
    let authority = Authority::generate()?;
    let made = token::mint(authority.pin(), &[]);
    if let Some(dir) = files {
        stored::replace(&dir.join("ca.pem"), authority.root_pem.as_bytes())?;
        if admin_token.is_none() {
            stored::replace(&dir.join(ADMIN_TOKEN_FILE), format!("{made}\n").as_bytes())?;
        }
    }
    Ok(State::new(authority, &admin_token.unwrap_or(made)))
}
