//! The controller's periodic work: it brings the cluster in line with what the agents report.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use levada_proto::cluster::{Cluster, Deployment, Stage, Version};
use levada_proto::{NodeId, Plan, PlanId};
use tokio::sync::Notify;

use crate::coordinators;
use crate::error::Error;
use crate::handle::ClusterHandle;
use crate::planner::Planner;
use crate::sessions::{Session, is_connected};
use crate::state::State;
use crate::versions::Versions;

const INTERVAL: Duration = Duration::from_millis(250);
/// How long a node may be silent before it is down, and is planned around.
pub(crate) const DOWN_AFTER: Duration = Duration::from_secs(5);
/// How long a node may be silent before it is given up. Until then it may still have runs on a
/// retired plan, which the other nodes must keep for it.
const GONE_AFTER: Duration = Duration::from_secs(30);

pub(crate) struct Reviewer {
    pub cluster: ClusterHandle,
    pub planner: Arc<Planner>,
    pub versions: Arc<Versions>,
    /// Notified when an agent has connected.
    pub arrivals: Arc<Notify>,
}

impl Reviewer {
    pub async fn run(self) {
        let mut last_problem = None;
        loop {
            let problem = self.review().await.err().map(|error| error.to_string());
            if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem) {
                tracing::error!("{problem}");
            }
            last_problem = problem;
            self.planner.follow_nodes();
            // A node that has just connected is up at once; all else can wait for the interval.
            _ = tokio::time::timeout(INTERVAL, self.arrivals.notified()).await;
        }
    }

    async fn review(&self) -> Result<(), Error> {
        let cluster = self.cluster.current();
        self.update_members(&cluster).await?;
        self.note_moves(&cluster).await?;
        if coordinators::review(&cluster, &self.cluster.sessions.borrow()) != cluster.coordinators {
            let move_keys = |state: &mut State| {
                self.cluster.review_coordinators(&mut state.cluster);
                Ok(())
            };
            self.cluster.ledger.change(move_keys).await?;
        }
        self.continue_restore().await?;
        self.bring_back_versions(&cluster).await?;
        self.forget_unused_plans(&cluster).await
    }

    /// Marks members as up or down, and notes a large change of their capacity.
    async fn update_members(&self, cluster: &Cluster) -> Result<(), Error> {
        self.cluster.sessions.send_if_modified(|sessions| {
            let is_gone = |id: &NodeId, session: &mut Session| {
                session.heard.elapsed() > GONE_AFTER
                    || cluster.member(*id).is_none() && session.connection.is_none()
            };
            let gone: Vec<_> = sessions.extract_if(.., is_gone).collect();
            // Without its session, a connection could not be closed when its node is removed.
            let connections = gone.iter().filter_map(|(_, session)| session.connection.as_ref());
            connections.for_each(|connection| connection.close(0u32.into(), b"gone"));
            !gone.is_empty()
        });
        let mut edits = BTreeMap::new();
        for member in &cluster.members {
            let seen = self.cluster.sessions.borrow().get(&member.id).map(|session| {
                let has_reported = session.report.revision > 0;
                (
                    session.heard.elapsed() < DOWN_AFTER,
                    has_reported.then_some(session.report.capacity),
                )
            });
            let (up, capacity) = seen.unwrap_or((false, None));
            // The quota moves all the time, and each change here goes to every agent's disk.
            let known = member.capacity;
            let capacity = capacity.filter(|now| {
                let gain = now.gained_bytes.abs_diff(known.gained_bytes);
                now.quota_bytes.abs_diff(known.quota_bytes) > known.quota_bytes / 4
                    || gain > (known.gained_bytes / 4).max(known.memory_bytes / 32)
                    || gain > 0 && now.gained_bytes == 0
            });
            if up != member.up {
                tracing::info!("node {} is {}", member.name, if up { "up" } else { "down" });
            }
            if up != member.up || capacity.is_some() {
                edits.insert(member.id, (up, capacity));
            }
        }
        // Apply them as one change, since each change is sent to every agent.
        if !edits.is_empty() {
            let apply = |cluster: &mut Cluster| {
                for member in &mut cluster.members {
                    if let Some(&(up, capacity)) = edits.get(&member.id) {
                        (member.up, member.capacity) = (up, capacity.unwrap_or(member.capacity));
                    }
                }
            };
            match self.cluster.ledger.database() {
                // The next leader, and the standbys meanwhile, go by this.
                Some(_) => {
                    let saved = self.cluster.ledger.change(|state| {
                        apply(&mut state.cluster);
                        Ok(())
                    });
                    saved.await?
                }
                None => self.cluster.ledger.change_unsaved(apply).await,
            }
        }
        Ok(())
    }

    /// Notes the nodes that have moved their journals into the database.
    async fn note_moves(&self, cluster: &Cluster) -> Result<(), Error> {
        let Some(database) = &cluster.database else { return Ok(()) };
        let has_moved = |node: &NodeId| {
            self.cluster.sessions.borrow().get(node).is_some_and(|it| it.report.has_moved_in)
        };
        if !database.journals.iter().any(has_moved) {
            return Ok(());
        }
        let note = |State { cluster, .. }: &mut State| {
            cluster.database.iter_mut().for_each(|it| it.journals.retain(|node| !has_moved(node)));
            Ok(())
        };
        self.cluster.ledger.change(note).await
    }

    /// Stops awaiting the nodes that have connected, and starts the handovers that had to wait.
    async fn continue_restore(&self) -> Result<(), Error> {
        let is_connected = |node: &NodeId| is_connected(&self.cluster.sessions.borrow(), *node);
        let is_due = |State { cluster, former_coordinators, .. }: &State| {
            cluster.awaited.iter().any(is_connected)
                || former_coordinators
                    .keys()
                    .any(|workflow| cluster.coordinators[workflow].from.is_none())
        };
        if !self.cluster.ledger.read(is_due).await {
            return Ok(());
        }
        let advance = |state: &mut State| {
            state.cluster.awaited.retain(|node| !is_connected(node));
            state.begin_handovers();
            Ok(())
        };
        self.cluster.ledger.change(advance).await
    }

    /// Has every node load the versions whose runs need other nodes than their homes. Each comes
    /// back as a retired deployment, and so goes when those runs have ended.
    async fn bring_back_versions(&self, cluster: &Cluster) -> Result<(), Error> {
        let is_missing = |cluster: &Cluster, version: &str| {
            cluster.deployments.iter().all(|it| it.id != PlanId::at_home(version))
        };
        let wanted: BTreeSet<_> = (self.cluster.sessions.borrow().values())
            .flat_map(|session| &session.report.wanted)
            .filter(|(_, version)| is_missing(cluster, version))
            .cloned()
            .collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let bring_back = |State { cluster, .. }: &mut State| {
            for (workflow, id) in wanted {
                let now = SystemTime::now();
                cluster.deployments.push(Arc::new(Deployment {
                    id: PlanId::at_home(&id),
                    stage: Stage::Retired,
                    workflow,
                    version: Version { id, folder: None, images: [].into(), deployed_at: now },
                    plan: Plan::default().into(),
                    revision: 1,
                    reason: "its runs need other nodes than their homes".into(),
                    made_at: now,
                    warm: None,
                }));
            }
            Ok(())
        };
        self.cluster.ledger.change(bring_back).await
    }

    /// Forgets the retired deployments that no agent has runs of any more.
    async fn forget_unused_plans(&self, cluster: &Cluster) -> Result<(), Error> {
        let retired = cluster.in_stage(Stage::Retired).map(|deployment| deployment.id);
        let drained: Vec<_> = retired
            .filter(|id| {
                self.cluster.sessions.borrow().values().all(|s| s.report.drained.contains(id))
            })
            .collect();
        if drained.is_empty() {
            return Ok(());
        }
        let forget = |state: &mut State| {
            state.cluster.deployments.retain(|deployment| !drained.contains(&deployment.id));
            Ok(())
        };
        self.cluster.ledger.change(forget).await?;
        self.versions.remove_unused_packs().await
    }
}
