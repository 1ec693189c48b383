//! Asks the database for the lead, and leads for as long as that is renewed.
//!
//! The database's clock decides when a lease has run out, and it saves no change of an earlier term.
//! So two controllers never both change the cluster, whatever each believes.

use std::convert::Infallible;
use std::fs::File;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use levada_proto::cluster::{Cluster, Member};
use levada_proto::control::Enrolment;
use levada_system::Sealer;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use super::role::Role;
use super::upkeep::Upkeep;
use crate::audit::AuditLog;
use crate::error::Error;
use crate::ledger::{Ledger, Saving};
use crate::options::Options;
use crate::packs::Packs;
use crate::parts::{Foundation, Parts};
use crate::review::DOWN_AFTER;
use crate::sessions::Session;
use crate::start::resume;
use crate::tables::{AuditTable, LEASE, Standing, StateTable};

const POLL: Duration = Duration::from_millis(300);
/// How long agents have to find a new leader before they count as down. They are looking already.
const RECONNECTING: Duration = Duration::from_millis(2500);

pub(super) struct Election {
    pub address: SocketAddr,
    pub options: Options,
    pub history_bytes: Option<u64>,
    pub enrolment: Enrolment,
    pub sealer: Arc<Sealer>,
    pub table: Arc<StateTable>,
    pub packs: Arc<Packs>,
    pub lock: Arc<File>,
    pub role: watch::Sender<Role>,
    /// The cluster as this controller last knew it.
    pub known: watch::Sender<Arc<Cluster>>,
}

impl Election {
    pub async fn run(self, stopping: CancellationToken) {
        let mut is_rewound = false;
        while let Some((term, asked_at)) =
            stopping.run_until_cancelled(self.stand_by(&mut is_rewound)).await
        {
            let was_rewound = std::mem::take(&mut is_rewound);
            tokio::select! {
                why = self.renew(term, asked_at, &mut is_rewound) => tracing::warn!("this controller leads no more: {why}"),
                Err(why) = self.lead(term, was_rewound) => tracing::warn!("this controller leads no more: {why}"),
                () = stopping.cancelled() => {}
            }
            self.step_down();
            _ = self.table.resign(term).await;
            // A controller that cannot lead leaves the others time to.
            stopping.run_until_cancelled(sleep(2 * POLL)).await;
        }
    }

    /// Follows the leader until this controller gets a term. Returns that, and when it was asked for.
    async fn stand_by(&self, is_rewound: &mut bool) -> (u64, Instant) {
        loop {
            let asked_at = Instant::now();
            let role = match self.table.lead(self.address, None).await {
                Ok(standing) => {
                    *is_rewound |= warn_if_rewound(&standing);
                    match standing.term {
                        Some(term) => return (term, asked_at),
                        None => self.follow(&standing).await,
                    }
                }
                Err(why) => Role::CutOff(why.to_string()),
            };
            self.set_role(role);
            sleep(POLL).await;
        }
    }

    /// Reads the state if it has changed, and returns the role that follows from it.
    async fn follow(&self, standing: &Standing) -> Role {
        let known = self.known.borrow().clone();
        if known.revision != standing.revision {
            // The heartbeat must go on, or a server that has stopped answering would go unnoticed.
            match tokio::time::timeout(LEASE, self.table.load(&known)).await {
                Ok(Ok(state)) => _ = self.known.send_replace(Arc::new(state.cluster)),
                Ok(Err(why)) => return Role::CutOff(why.to_string()),
                Err(_) => return Role::Electing,
            }
        }
        let leader =
            self.known.borrow().controller.filter(|it| standing.was_led && *it != self.address);
        leader.map_or(Role::Electing, Role::Standby)
    }

    fn set_role(&self, role: Role) {
        self.role.send_if_modified(|known| {
            match (&*known, &role) {
                (Role::Standby(old), Role::Standby(new)) if old == new => return false,
                (Role::Electing, Role::Electing) | (Role::CutOff(_), Role::CutOff(_)) => {
                    return false;
                }
                (_, Role::Standby(leader)) => tracing::info!("the controller at {leader} leads"),
                (_, Role::Leader(_)) => tracing::info!("this controller leads"),
                (_, Role::CutOff(why)) => {
                    tracing::error!("{why}; nothing can be changed until it is back")
                }
                (_, Role::Electing) => {}
            }
            *known = role;
            true
        });
    }

    /// Renews the lease until that fails, and returns why it has.
    async fn renew(&self, term: u64, asked_at: Instant, is_rewound: &mut bool) -> String {
        let mut ends_at = asked_at + LEASE;
        loop {
            sleep(POLL).await;
            let asked_at = Instant::now();
            match timeout_at(ends_at, self.table.lead(self.address, Some(term))).await {
                Ok(Ok(standing)) if warn_if_rewound(&standing) => {
                    *is_rewound = true;
                    return "its state must be read again".into();
                }
                Ok(Ok(Standing { term: Some(_), .. })) => ends_at = asked_at + LEASE,
                Ok(Ok(_)) => return "another has been elected".into(),
                Ok(Err(_)) if Instant::now() < ends_at => {}
                Ok(Err(why)) => return why.to_string(),
                Err(_) => return "its lease has run out".into(),
            }
        }
    }

    async fn lead(&self, term: u64, is_rewound: bool) -> Result<Infallible, Error> {
        let known = self.known.borrow().clone();
        let mut state = self.table.load(&known).await?;
        resume(&mut state, self.address, is_rewound);
        state.replace_lost_plans();
        let database = state.cluster.database.get_or_insert_default();
        database.term = term;
        database.controllers.insert(self.address, true);
        let session = |member: &Member| {
            let silent_for = if member.up { DOWN_AFTER - RECONNECTING } else { DOWN_AFTER };
            let heard = std::time::Instant::now() - silent_for;
            (member.id, Session { heard, ..Session::new(None) })
        };
        let audit = AuditTable { client: self.table.client.clone(), sealer: self.sealer.clone() };
        let foundation = Foundation {
            sessions: state.cluster.members.iter().map(session).collect(),
            ledger: Ledger::new(
                Saving::Database(self.table.clone(), term),
                state,
                self.lock.clone(),
            ),
            packs: self.packs.clone(),
            audit: AuditLog::Database(audit.clone()),
            sealer: self.sealer.clone(),
            enrolment: Some(self.enrolment.clone()),
        };
        let parts = Arc::new(Parts::start(foundation, &self.options).await?);
        let ledger = parts.controller.cluster.ledger.clone();
        self.set_role(Role::Leader(parts));
        let upkeep = Upkeep { ledger: ledger.clone(), audit, history_bytes: self.history_bytes };
        ledger.deposed.run_until_cancelled(upkeep.run()).await.ok_or(Error::Deposed)
    }

    fn step_down(&self) {
        let Role::Leader(parts) = self.role.send_replace(Role::Electing) else { return };
        let cluster = &parts.controller.cluster;
        cluster.ledger.deposed.cancel();
        self.known.send_replace(cluster.current());
        let sessions = cluster.sessions.borrow();
        let connections = sessions.values().filter_map(|session| session.connection.as_ref());
        connections.for_each(|connection| connection.close(0u32.into(), b"deposed"));
    }
}

fn warn_if_rewound(standing: &Standing) -> bool {
    if standing.is_rewound {
        tracing::error!(
            "the database has gone back in time; repeat the latest deploys and changes to tokens and secrets"
        );
    }
    standing.is_rewound
}
