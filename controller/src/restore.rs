//! Brings the controller's state up to date after a restore from a backup.
//!
//! An agent sends what it last knew of the cluster whenever it connects, and hears nothing until
//! the controller has merged that. So no coordinator is ever told that it keeps keys which it has
//! handed on. Members, removals and coordinators are merged. Workflows, secrets and tokens stay as
//! the backup has them.

use std::path::Path;
use std::time::SystemTime;

use levada_proto::NodeId;
use levada_proto::cluster::{Coordinator, Member};
use levada_proto::control::LastKnown;
use levada_system::stored::LOCK_FILE;

use crate::error::Error;
use crate::state::{MAX_NODES, State};

/// How far the revision jumps past the last known one, to clear any that were never saved.
pub(crate) const REVISION_GAP: u64 = 1 << 20;

/// Returns true if the state file was copied into its folder. Call it before the folder is locked.
///
/// A backup lacks the lock file, or else its files are older than their creation. A disk's snapshot
/// shows neither sign, and is noticed when an agent knows more than the controller.
pub(crate) fn is_copy(state_file: &Path) -> bool {
    let Ok(metadata) = state_file.metadata() else { return false };
    let times = metadata.created().ok().zip(metadata.modified().ok());
    !state_file.with_file_name(LOCK_FILE).exists()
        || times.is_some_and(|(created, modified)| created > modified)
}

impl State {
    /// Stops trusting what may have changed since the backup.
    pub(crate) fn begin_restore(&mut self, is_connected: impl Fn(NodeId) -> bool) {
        self.restored_at = self.cluster.revision;
        let members = self.cluster.members.iter().map(|member| member.id);
        self.cluster.awaited = members.filter(|node| !is_connected(*node)).collect();
        self.drained.clear();
        // A schedule that the backup brings back must not make up for the firings of the past.
        self.cluster
            .coordinators
            .values_mut()
            .for_each(|coordinator| coordinator.chosen_at = SystemTime::now());
        // Nodes that joined after the backup have the next ids. The gap is random, so that two
        // restores of one backup do not give out the same ids either.
        let gap = fastrand::u16(MAX_NODES as u16..2 * MAX_NODES as u16);
        self.next_node += gap.min((u16::MAX - self.next_node) / 2);
    }

    /// Merges what a connecting member knows. Returns true if anything changed.
    pub(crate) fn learn_from(
        &mut self,
        member: &Member,
        key: &str,
        known: &LastKnown,
        is_connected: impl Fn(NodeId) -> bool,
    ) -> Result<bool, Error> {
        let node = member.id;
        if self.cluster.removed.contains(&node) {
            return Err(Error::Removed);
        }
        if let Some(other) = self.cluster.member(node)
            && self.keys.get(&node).is_some_and(|own| own != key)
        {
            return Err(Error::IdTaken(other.name.clone()));
        }
        let mut changed = false;
        // Revisions name plans, so none may be used twice, even if this machine's clock is slow.
        if known.revision > self.cluster.revision {
            self.cluster.revision = known.revision.saturating_add(REVISION_GAP).min(u64::MAX / 2);
            changed = true;
        }
        if known.revision > self.restored_at && self.is_behind(known) {
            self.begin_restore(is_connected);
            changed = true;
        }
        changed |= self.merge_members(known);
        if self.cluster.member(node).is_none() {
            self.insert_member(member.clone(), false)?;
        }
        changed |= self.keys.insert(node, key.to_owned()).is_none();
        changed |= self.merge_coordinators(node, known);
        changed |= self.cluster.awaited.remove(&node);
        self.begin_handovers();
        Ok(changed)
    }

    /// Returns true if the agent knows of a change that this state lacks.
    fn is_behind(&self, known: &LastKnown) -> bool {
        known.members.iter().any(|member| self.is_stranger(member.id))
            || !known.removed.is_subset(&self.cluster.removed)
            || known
                .coordinators
                .iter()
                .any(|(workflow, coordinator)| self.is_later(workflow, coordinator))
    }

    /// Returns true if the node is neither a member nor known to have been removed.
    fn is_stranger(&self, node: NodeId) -> bool {
        self.cluster.member(node).is_none() && !self.cluster.removed.contains(&node)
    }

    fn is_later(&self, workflow: &str, coordinator: &Coordinator) -> bool {
        self.cluster.coordinators.get(workflow).is_none_or(|own| coordinator.since > own.since)
    }

    /// Adds the nodes that joined after the backup, and removes those that were removed after it.
    fn merge_members(&mut self, known: &LastKnown) -> bool {
        let mut changed = false;
        for &node in &known.removed {
            // A node that has connected since the restore may have new runs, so it stays.
            if self.is_stranger(node) || self.cluster.awaited.contains(&node) {
                self.remove_member(node);
                self.next_node = self.next_node.max(node.0.saturating_add(1));
                changed = true;
            }
        }
        for member in &known.members {
            if self.is_stranger(member.id)
                && self.insert_member(Member { up: false, ..member.clone() }, false).is_ok()
            {
                self.cluster.awaited.insert(member.id);
                changed = true;
            }
        }
        changed
    }

    /// Takes the later coordinator of each workflow, and notes any other node that has acted as
    /// one.
    fn merge_coordinators(&mut self, node: NodeId, known: &LastKnown) -> bool {
        let mut changed = false;
        for (workflow, theirs) in &known.coordinators {
            // The backup was taken during a handover that has since ended.
            if let Some(ours) = self.cluster.coordinators.get_mut(workflow)
                && ours.since == theirs.since
                && theirs.from.is_none()
            {
                changed |= ours.from.take().is_some();
            }
            let ours = self.cluster.coordinators.get(workflow).copied();
            let (coordinator, other) = if self.is_later(workflow, theirs) {
                let coordinator = Coordinator { chosen_at: SystemTime::now(), ..*theirs };
                self.cluster.coordinators.insert(workflow.clone(), coordinator);
                changed = true;
                // The coordinator that is replaced has taken keys if it has connected since the
                // restore.
                let replaced = ours.map(|ours| ours.node).filter(|id| *id != node);
                (coordinator, replaced.filter(|id| !self.cluster.awaited.contains(id)))
            } else {
                (self.cluster.coordinators[workflow], Some(node).filter(|_| theirs.node == node))
            };
            if let Some(other) =
                other.filter(|id| *id != coordinator.node && Some(*id) != coordinator.from)
                && !self.cluster.has_moved_in(other)
            {
                changed |=
                    self.former_coordinators.entry(workflow.clone()).or_default().insert(other);
            }
        }
        changed
    }

    /// Starts a handover from the next former coordinator of each workflow, unless one is under
    /// way.
    pub(crate) fn begin_handovers(&mut self) {
        let Self { cluster, former_coordinators, .. } = self;
        former_coordinators.retain(|workflow, nodes| {
            let coordinator = cluster.coordinators[workflow];
            nodes.retain(|node| *node != coordinator.node && cluster.member(*node).is_some());
            if coordinator.from.is_none()
                && let from @ Some(_) = nodes.pop_first()
            {
                let (since, chosen_at) = (cluster.revision, SystemTime::now());
                cluster.coordinators.insert(
                    workflow.clone(),
                    Coordinator { from, since, chosen_at, ..coordinator },
                );
            }
            !nodes.is_empty()
        });
    }
}
