//! Admits nodes to the cluster, and issues their certificates.

use std::sync::Arc;
use std::time::Duration;

use levada_net::link;
use levada_net::tls::node_name;
use levada_proto::cluster::{Cluster, Member};
use levada_proto::control::{Claim, Enrolment, Greeting, LastKnown, Welcome};
use levada_proto::{NodeId, Role, Token};
use quinn::Connection;
use tokio::time::Interval;

use crate::error::Error;
use crate::handle::ClusterHandle;
use crate::sessions::is_connected;
use crate::state::State;

#[derive(Clone)]
pub(crate) struct Members {
    pub cluster: ClusterHandle,
    pub certificate_lifetime: Duration,
    /// What further controllers are given, if there is a database.
    pub enrolment: Option<Arc<Enrolment>>,
}

impl Members {
    /// Admits a newcomer, or updates a member's address, capacity and offer. The caller has checked that a
    /// member's certificate names it.
    pub async fn welcome(
        &self,
        Greeting { claim, address, capacity }: Greeting,
        known: LastKnown,
        connection: &Connection,
    ) -> Result<Welcome, Error> {
        let member = Member {
            id: NodeId(0),
            name: String::new(),
            address,
            capacity,
            offer: known.offer.clone(),
            up: false,
            draining: false,
        };
        let node = match claim {
            Claim::Newcomer { token, name, exact, public_key } => {
                // Just after a start, wait for the members: they may know of ids that a backup
                // lacks.
                self.cluster
                    .wait_for(|cluster, sessions| {
                        let mut up = cluster.members.iter().filter(|member| member.up);
                        up.all(|member| is_connected(sessions, member.id)).then_some(())
                    })
                    .await;
                let admit = |state: &mut State| {
                    let token = Token::find(&state.cluster.tokens, &token);
                    token.filter(|token| token.role == Role::Join).ok_or(Error::BadJoinToken)?;
                    state.add_member(Member { name, ..member }, exact, hex::encode(public_key))
                };
                self.cluster.ledger.change(admit).await?
            }
            Claim::Controller { .. } => return Err(Error::BadJoinToken),
            Claim::Member(node) => {
                let key = hex::encode(link::public_key(connection).ok_or(Error::Removed)?);
                let member = Member { id: node, name: known.name.clone(), ..member };
                self.learn_from(&member, &key, &known).await?;
                self.edit_member(node, |known| {
                    (known.address, known.capacity) = (address, capacity);
                    known.offer = member.offer.clone();
                })
                .await;
                node
            }
        };
        self.certify(node).await
    }

    /// Admits a further controller.
    pub fn enrol_controller(&self, token: &str) -> Result<Enrolment, Error> {
        let cluster = self.cluster.current();
        let token = Token::find(&cluster.tokens, token).filter(|it| it.role == Role::Controller);
        token.and(self.enrolment.as_deref().cloned()).ok_or(Error::BadControllerToken)
    }

    /// Issues a new certificate to a member.
    pub async fn certify(&self, node: NodeId) -> Result<Welcome, Error> {
        let issue = |state @ State { authority, cluster, .. }: &State| {
            let Member { name, address, .. } = cluster.member(node).ok_or(Error::Removed)?;
            let key = state.key_of(node)?;
            let certificate =
                authority.issue(&node_name(node), address.ip(), &key, self.certificate_lifetime)?;
            let database = self.enrolment.as_ref().map(|it| it.database.clone());
            Ok(Welcome {
                node,
                name: name.clone(),
                root: authority.root.clone(),
                certificate,
                database,
            })
        };
        self.cluster.ledger.read(issue).await
    }

    /// Returns a timer that ticks whenever a third of a certificate's lifetime has passed.
    pub fn renewals(&self) -> Interval {
        let period = self.certificate_lifetime / 3;
        tokio::time::interval_at(tokio::time::Instant::now() + period, period)
    }

    /// Checks a connecting member's key, and merges what it knows. Saves only if that changes the
    /// state.
    async fn learn_from(&self, member: &Member, key: &str, known: &LastKnown) -> Result<(), Error> {
        let learn = |state: &mut State| {
            let sessions = self.cluster.sessions.borrow();
            state.learn_from(member, key, known, |node| is_connected(&sessions, node))
        };
        if self.cluster.ledger.read(|state| learn(&mut state.clone())).await? {
            self.cluster.ledger.change(learn).await?;
            tracing::info!("learned what node {} knows of the time after the backup", member.name);
        }
        Ok(())
    }

    async fn edit_member(&self, node: NodeId, edit: impl Fn(&mut Member)) {
        let Some(known) = self.cluster.current().member(node).cloned() else { return };
        let mut edited = known.clone();
        edit(&mut edited);
        if edited != known {
            let apply = |cluster: &mut Cluster| {
                cluster.members.iter_mut().filter(|m| m.id == node).for_each(edit)
            };
            self.cluster.ledger.change_unsaved(apply).await;
        }
    }
}
