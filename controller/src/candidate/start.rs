//! Starts a controller that has a database, and stops it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use levada_net::link;
use levada_net::tls::Admit;
use levada_system::stored;
use quinn::Endpoint;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::election::Election;
use super::front::Front;
use super::opening::{DatabaseOptions, Opened, open};
use super::role::Role;
use crate::error::Error;
use crate::options::Options;
use crate::packs::Packs;
use crate::start::keep_certified;

/// A running controller that leads whenever it is elected.
pub struct Candidate {
    pub address: SocketAddr,
    stopping: CancellationToken,
    election: JoinHandle<()>,
}

impl Candidate {
    /// Returns once this controller or another leads.
    pub async fn start(options: Options, database: DatabaseOptions) -> Result<Self, Error> {
        let lock = Arc::new(stored::lock(&options.data_dir)?);
        let (tcp, udp) = link::bind(options.listen)?;
        let address = link::advertised(tcp.local_addr()?, options.advertise, None)?;
        let Opened { enrolment, sealer, table, state } = open(&options, &database, address).await?;
        let packs =
            Arc::new(Packs::open(options.data_dir.join("packs"), Some(table.client.clone()))?);
        let credentials = keep_certified(state.authority.clone(), address.ip(), &options)?;
        let endpoint = link::endpoint(udp, &credentials, Admit::Applicants)?;

        let (role, known) =
            (watch::Sender::new(Role::Electing), watch::Sender::new(Arc::new(state.cluster)));
        let front = Front::new(role.subscribe(), known.subscribe(), state.authority.pin())
            .map_err(io::Error::other)?;
        let tcp = tokio::net::TcpListener::from_std(tcp)?;
        tokio::spawn(levada_api::serve(tcp, credentials, front.routes(), Default::default()));
        tokio::spawn(accept_all(endpoint, role.subscribe()));

        let (mut settled, stopping, history_bytes) =
            (role.subscribe(), CancellationToken::new(), database.history_bytes);
        let election = Election {
            address,
            options,
            history_bytes,
            enrolment,
            sealer,
            table,
            packs,
            lock,
            role,
            known,
        };
        let election = tokio::spawn(election.run(stopping.clone()));
        _ = settled
            .wait_for(|role| matches!(role, Role::Leader(_) | Role::Standby(_)))
            .await
            .is_ok();
        Ok(Self { address, stopping, election })
    }

    /// Gives up the lead, if this controller has it, so that another takes over at once.
    pub async fn stop(self) {
        self.stopping.cancel();
        _ = self.election.await;
    }
}

/// Takes the agents' connections while this controller leads. A refusal sends them to the others.
async fn accept_all(endpoint: Endpoint, role: watch::Receiver<Role>) {
    while let Some(incoming) = endpoint.accept().await {
        match &*role.borrow() {
            Role::Leader(parts) => parts.links.accept(incoming),
            _ => incoming.refuse(),
        }
    }
}
