//! The controller's part in schedules: it keeps their pauses, and says when a firing falls due
//! while its coordinator is down. The coordinators do the firing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use levada_proto::cluster::{Cluster, Member, Stage, instant_of};
use prometheus::IntGaugeVec;

use crate::error::Error;
use crate::handle::ClusterHandle;
use crate::packs::Packs;
use crate::state::State;

/// How long a node may have been down before the controller notices.
const NOTICE_SECONDS: i64 = 10;

pub(crate) struct Schedules {
    pub cluster: ClusterHandle,
    pub packs: Arc<Packs>,
}

impl Schedules {
    /// Pauses or resumes a workflow's schedules, and returns once every agent that is up has heard.
    /// Returns false if they were so already.
    pub async fn set_paused(&self, name: &str, is_paused: bool) -> Result<bool, Error> {
        let unknown = || Error::UnknownWorkflow(name.to_owned());
        let active = self.cluster.current().active(name).cloned().ok_or_else(unknown)?;
        if is_paused && self.packs.workflow(&active.version.id).await?.schedules.is_empty() {
            return Err(Error::Conflict(format!("`{name}` has no schedules")));
        }
        let change = |State { cluster, .. }: &mut State| {
            cluster.active(name).ok_or_else(unknown)?;
            let pauses = cluster.pauses.entry(name.to_owned()).or_default();
            Ok(pauses.set(is_paused, instant_of(SystemTime::now())))
        };
        self.cluster.publish(change).await
    }

    /// For each workflow whose coordinator is down, keeps `due_at` at the first firing since then.
    /// A coordinator that is up reports that metric itself.
    pub async fn report_lost_coordinators(self: Arc<Self>, due_at: IntGaugeVec) {
        let (mut view, mut lost_at) = (self.cluster.ledger.view(), BTreeMap::<String, i64>::new());
        loop {
            let cluster = view.borrow_and_update().clone();
            let is_lost = |name: &str| {
                cluster.active(name).is_some()
                    && !cluster.pauses_of(name).is_paused()
                    && !coordinator_of(&cluster, name).is_some_and(|node| node.up)
            };
            for (name, _) in lost_at.extract_if(.., |name, _| !is_lost(name)) {
                _ = due_at.remove_label_values(&[name]);
            }
            for active in cluster.in_stage(Stage::Active).filter(|it| is_lost(&it.workflow)) {
                let (name, now) = (&active.workflow, instant_of(SystemTime::now()));
                let since = (*lost_at.entry(name.clone()).or_insert(now - NOTICE_SECONDS))
                    .max(instant_of(active.version.deployed_at))
                    .max(cluster.pauses_of(name).last_end());
                let Ok(workflow) = self.packs.workflow(&active.version.id).await else { continue };
                match workflow.schedules.iter().filter_map(|it| it.firings.next_after(since)).min()
                {
                    Some(first) => due_at.with_label_values(&[name]).set(first),
                    None => _ = due_at.remove_label_values(&[name]),
                }
            }
            if view.changed().await.is_err() {
                return;
            }
        }
    }
}

pub(crate) fn coordinator_of<'a>(cluster: &'a Cluster, workflow: &str) -> Option<&'a Member> {
    cluster.member(cluster.coordinators.get(workflow)?.node)
}
