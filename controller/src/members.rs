//! Who is in the cluster: joining, and being up or down.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use levada_net::link;
use levada_net::tls::node_name;
use levada_proto::cluster::{Cluster, Member, Stage};
use levada_proto::control::{Claim, Greeting, LastKnown, Report, Welcome};
use levada_proto::{NodeId, Role, Token};
use quinn::Connection;

use crate::ledger::State;
use crate::{Controller, Error, coordinators};

/// A node that has been silent this long is down, and is planned around.
const DOWN_AFTER: Duration = Duration::from_secs(5);
/// Until this long it may still have runs on a retired plan, which others must keep for it.
const GONE_AFTER: Duration = Duration::from_secs(30);

pub(crate) const MAX_NODES: usize = 1000;
const MAX_NAME_BYTES: usize = 100;

/// What is known of the members that may be alive.
pub(crate) type Sessions = BTreeMap<NodeId, Session>;

pub(crate) struct Session {
    /// None until it has connected to this controller.
    pub connection: Option<Connection>,
    pub report: Report,
    pub heard: Instant,
}

impl Session {
    pub fn new(connection: Option<Connection>) -> Self {
        Self { connection, report: Report::default(), heard: Instant::now() }
    }
}

pub(crate) fn is_connected(sessions: &Sessions, node: NodeId) -> bool {
    sessions.get(&node).is_some_and(|session| session.connection.is_some())
}

impl Controller {
    /// Admits a newcomer, or notes where a member now is. The caller has checked a member's name.
    pub(crate) async fn welcome(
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
            up: false,
            draining: false,
        };
        let node = match claim {
            Claim::Newcomer { token, name, exact, public_key } => {
                // Just after a start, members may be about to tell of ids that a backup lacks.
                self.wait_for(|cluster, sessions| {
                    let mut up = cluster.members.iter().filter(|member| member.up);
                    up.all(|member| is_connected(sessions, member.id)).then_some(())
                })
                .await;
                let admit = |state: &mut State| {
                    let token = Token::find(&state.cluster.tokens, &token);
                    token.filter(|token| token.role == Role::Join).ok_or(Error::BadJoinToken)?;
                    add_member(state, Member { name, ..member }, exact, hex::encode(public_key))
                };
                self.ledger.change(admit).await?
            }
            Claim::Member(node) => {
                let key = hex::encode(link::public_key(connection).ok_or(Error::Removed)?);
                let member = Member { id: node, name: known.name.clone(), ..member };
                self.learn_from(&member, &key, &known).await?;
                self.edit_member(node, |known| {
                    (known.address, known.capacity) = (address, capacity)
                })
                .await;
                node
            }
        };
        self.certify(node).await
    }

    pub(crate) async fn certify(&self, node: NodeId) -> Result<Welcome, Error> {
        let issue = |state @ State { authority, cluster, .. }: &State| {
            let Member { name, address, .. } = cluster.member(node).ok_or(Error::Removed)?;
            let key = state.key_of(node)?;
            let certificate =
                authority.issue(&node_name(node), address.ip(), &key, self.certificate_lifetime)?;
            Ok(Welcome { node, name: name.clone(), root: authority.root.clone(), certificate })
        };
        self.ledger.read(issue).await
    }

    /// Brings the members' state in line with what they report, and forgets plans that all are done with.
    pub(crate) async fn review(&self) -> Result<(), Error> {
        let cluster = self.ledger.cluster();
        self.sessions.send_if_modified(|sessions| {
            let is_gone = |id: &NodeId, session: &mut Session| {
                session.heard.elapsed() > GONE_AFTER
                    || cluster.member(*id).is_none() && session.connection.is_none()
            };
            sessions.extract_if(.., is_gone).count() > 0
        });
        let mut edits = BTreeMap::new();
        for member in &cluster.members {
            let seen = self.sessions.borrow().get(&member.id).map(|session| {
                let has_reported = session.report.revision > 0;
                (
                    session.heard.elapsed() < DOWN_AFTER,
                    has_reported.then_some(session.report.capacity),
                )
            });
            let (up, capacity) = seen.unwrap_or((false, None));
            // The quota moves all the time, and each change here goes to every agent's disk.
            let known = member.capacity.quota_bytes;
            let capacity = capacity.filter(|now| now.quota_bytes.abs_diff(known) > known / 4);
            if up != member.up {
                tracing::info!("node {} is {}", member.name, if up { "up" } else { "down" });
            }
            if up != member.up || capacity.is_some() {
                edits.insert(member.id, (up, capacity));
            }
        }
        // As one change, since every agent is sent each.
        if !edits.is_empty() {
            let apply = |cluster: &mut Cluster| {
                for member in &mut cluster.members {
                    if let Some(&(up, capacity)) = edits.get(&member.id) {
                        (member.up, member.capacity) = (up, capacity.unwrap_or(member.capacity));
                    }
                }
            };
            self.ledger.observe(apply).await;
        }
        if coordinators::review(&cluster, &self.sessions.borrow()) != cluster.coordinators {
            let move_keys = |state: &mut State| {
                self.review_coordinators(&mut state.cluster);
                Ok(())
            };
            self.ledger.change(move_keys).await?;
        }
        self.continue_restore().await?;
        let retired = cluster.in_stage(Stage::Retired).map(|deployment| deployment.id);
        let drained: Vec<_> = retired
            .filter(|id| self.sessions.borrow().values().all(|s| s.report.drained.contains(id)))
            .collect();
        if drained.is_empty() {
            return Ok(());
        }
        let forget = |state: &mut State| {
            state.cluster.deployments.retain(|deployment| !drained.contains(&deployment.id));
            Ok(())
        };
        self.ledger.change(forget).await?;
        self.remove_unused_packs().await
    }

    pub(crate) fn review_coordinators(&self, cluster: &mut Cluster) {
        cluster.coordinators = coordinators::review(cluster, &self.sessions.borrow());
    }

    async fn edit_member(&self, node: NodeId, edit: impl Fn(&mut Member)) {
        let Some(known) = self.ledger.cluster().member(node).cloned() else { return };
        let mut edited = known.clone();
        edit(&mut edited);
        if edited != known {
            let apply = |cluster: &mut Cluster| {
                cluster.members.iter_mut().filter(|m| m.id == node).for_each(edit)
            };
            self.ledger.observe(apply).await;
        }
    }
}

impl State {
    fn key_of(&self, node: NodeId) -> Result<Vec<u8>, Error> {
        let key = self.cluster.member(node).and(self.keys.get(&node));
        key.and_then(|key| hex::decode(key).ok()).ok_or(Error::Removed)
    }
}

pub(crate) fn add_member(
    state: &mut State,
    member: Member,
    exact: bool,
    key: String,
) -> Result<NodeId, Error> {
    // It joined before, and did not hear the answer.
    if let Some((node, _)) = state.keys.iter().find(|(_, known)| **known == key) {
        return Ok(*node);
    }
    let id = NodeId(state.next_node);
    insert_member(state, Member { id, ..member }, exact)?;
    state.keys.insert(id, key);
    Ok(id)
}

/// Adds a member under the id that it has. If its name is taken and not `exact`, adds a number to it.
pub(crate) fn insert_member(
    state: &mut State,
    mut member: Member,
    exact: bool,
) -> Result<(), Error> {
    let (members, wanted) = (&mut state.cluster.members, member.name.clone());
    let is_plain = wanted.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    if !is_plain || !wanted.starts_with(char::is_alphanumeric) || wanted.len() > MAX_NAME_BYTES {
        let rule = format!("use up to {MAX_NAME_BYTES} letters, digits, `_`, `-` and `.`");
        return Err(Error::Invalid(format!("{wanted:?} cannot be a node's name; {rule}")));
    }
    if members.len() >= MAX_NODES || member.id.0 == u16::MAX {
        return Err(Error::Conflict(format!(
            "a cluster may have {MAX_NODES} nodes at once, and {} in all",
            u16::MAX
        )));
    }
    for number in 2.. {
        if members.iter().all(|other| other.name != member.name) {
            break;
        } else if exact {
            let advice = format!(
                "choose another, or take that node out with `levada drain {wanted} --remove`"
            );
            return Err(Error::Conflict(format!("a node is already named {wanted}; {advice}")));
        }
        member.name = format!("{wanted}-{number}");
    }
    state.next_node = state.next_node.max(member.id.0 + 1);
    members.insert(members.partition_point(|other| other.id < member.id), member);
    Ok(())
}
