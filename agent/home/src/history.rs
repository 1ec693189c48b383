//! The runs that this node knows: all that are under way, and the ended ones that retention keeps.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{self, Included, Unbounded};
use std::sync::Arc;

use itertools::Itertools;
use levada_journal::{Files, Journal};
use levada_proto::{Durability, NodeId, RunId};
use rustc_hash::FxHashMap;

use crate::by_version::ByVersion;
use crate::pacing::PAGE;
use crate::record::{Head, Micros, QUEUE_TABLE, QueueEntry, Status};
use crate::retention::{Place, Rank, Retention, RetentionQueue};
use crate::run::{Live, Run, State};
use crate::shared::Hold;

/// The least that a run on disk counts for, since it also takes some memory.
const DISK_FLOOR_BYTES: u64 = 8 << 10;
/// A run is large if it takes more than one part in this many of `Retention::bytes`.
const LARGE_SHARE: u64 = 4;
/// The memory for ended runs whose durability is `none`.
const MEMORY_BYTES: u64 = 1 << 30;
const MEMORY_RUNS: u64 = 10_000;

#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub under_way: usize,
    /// The number of those runs that are in a queue, or have a sleep, a wait or a child under way.
    pub waiting: usize,
}

pub(crate) struct History {
    runs: BTreeMap<RunId, Run>,
    /// Runs that are known only for their keys: those that have made room for others, and those of
    /// other homes whose keys were handed on to this node.
    key_only: BTreeMap<RunId, Run>,
    /// The run that began with each idempotency key, by workflow and key.
    keys: BTreeMap<(Arc<str>, Arc<str>), RunId>,
    /// The child runs, by parent and child name, which begins with the step's key.
    children: BTreeMap<(RunId, Arc<str>), RunId>,
    by_version: ByVersion,
    /// The counts of each workflow's runs under way.
    active: FxHashMap<Arc<str>, Counts>,
    on_disk: RetentionQueue,
    /// The large runs on disk. They have as much room again, so that they and the others do not
    /// push each other out.
    large_on_disk: RetentionQueue,
    in_memory: RetentionQueue,
    /// The retention queue of `key_only`, which is limited by age alone.
    for_keys: RetentionQueue,
    /// The size of the code that is kept for redrives alone, by version, with the run that counts
    /// for it. That is the version's newest, so the code counts until its last run goes.
    kept_code: BTreeMap<Arc<str>, (RunId, u64)>,
    large_bytes: u64,
    node: NodeId,
    /// The runs that are yet to be cleared from the journal, each with the head, if any, that stays
    /// for its key.
    pub forgotten: VecDeque<(RunId, Option<Head>)>,
    last_serial: u64,
    last_created: Micros,
}

impl History {
    pub fn new(node: NodeId, retention: Retention) -> Self {
        Self {
            runs: BTreeMap::new(),
            key_only: BTreeMap::new(),
            keys: BTreeMap::new(),
            by_version: ByVersion::default(),
            children: BTreeMap::new(),
            active: FxHashMap::default(),
            on_disk: RetentionQueue::new(retention, DISK_FLOOR_BYTES),
            large_on_disk: RetentionQueue::new(retention, 0),
            in_memory: RetentionQueue::new(
                Retention { bytes: MEMORY_BYTES, ..retention },
                MEMORY_BYTES / MEMORY_RUNS,
            ),
            for_keys: RetentionQueue::new(Retention { bytes: u64::MAX, ..retention }, 0),
            kept_code: BTreeMap::new(),
            large_bytes: (retention.bytes / LARGE_SHARE).max(DISK_FLOOR_BYTES),
            node,
            forgotten: VecDeque::new(),
            last_serial: 0,
            last_created: 0,
        }
    }

    /// Rebuilds the history from the journal's heads. Returns the unfinished runs, which must go
    /// on.
    pub fn restore(
        &mut self,
        mut heads: Vec<(RunId, Head)>,
        journal: &Journal<impl Files>,
    ) -> Vec<Run> {
        // A key may have been used again after its first run was forgotten.
        heads.sort_by_key(|(_, head)| head.created_at);
        let (mut unended, node) = (Vec::new(), self.node);
        for (id, head) in heads {
            self.last_created =
                self.last_created.max(if id.home == node { head.created_at } else { 0 });
            match head.ended {
                None if id.home == node => unended.push(self.begin(id, head, None)),
                _ => self.add_ended(Run { id, head, state: State::OnDisk }, journal.bytes_of(id)),
            }
        }
        let is_known = |id: &RunId| self.runs.contains_key(id) || self.key_only.contains_key(id);
        let strays = journal.runs().into_iter().filter(|id| !is_known(id) && *id != QUEUE_TABLE);
        self.forgotten = strays.map(|id| (id, None)).collect();
        unended
    }

    /// Returns the next serial and a strictly increasing creation time, even if the clock goes
    /// back.
    pub fn next_serial(&mut self, now: Micros) -> (u64, Micros) {
        (self.last_serial, self.last_created) =
            (self.last_serial + 1, now.max(self.last_created + 1));
        (self.last_serial, self.last_created)
    }

    pub fn get(&self, id: RunId) -> Option<&Run> {
        self.runs.get(&id)
    }

    pub fn with_key(&self, workflow: &Arc<str>, key: &Arc<str>) -> Option<&Run> {
        self.get_even_key_only(*self.keys.get(&(workflow.clone(), key.clone()))?)
    }

    /// Returns the runs of a workflow's keys in the order of the keys, also those that are kept
    /// only for their keys.
    pub fn with_keys(
        &self,
        workflow: &Arc<str>,
        from: Bound<Arc<str>>,
    ) -> impl Iterator<Item = (&Arc<str>, &Run)> {
        let keys = self.keys.range((start_in(workflow.clone(), from), Unbounded));
        let own = keys.take_while(move |((its, _), _)| its == workflow);
        own.filter_map(|((_, key), id)| Some((key, self.get_even_key_only(*id)?)))
    }

    /// Returns the `scheduled_at` of the run with the greatest key that begins with `prefix`.
    pub fn last_scheduled(&self, workflow: &str, prefix: &str) -> Option<u64> {
        let key = |text: &str| (Arc::from(workflow), Arc::from(text));
        let keys = self.keys.range(key(prefix)..key(&format!("{prefix}{}", char::MAX)));
        keys.rev().find_map(|(_, id)| self.get_even_key_only(*id)?.head.scheduled_at)
    }

    fn get_even_key_only(&self, id: RunId) -> Option<&Run> {
        self.runs.get(&id).or_else(|| self.key_only.get(&id))
    }

    pub fn by_version(&self) -> &ByVersion {
        &self.by_version
    }

    pub fn durable_under_way(&self) -> Vec<Run> {
        self.by_version.recoverable().map(|id| self.runs[&id].clone()).collect()
    }

    /// Removes up to a [`PAGE`] of the runs that are in the journal alone. Returns true if there
    /// may be more.
    pub fn remove_stored(&mut self) -> bool {
        let all = self.key_only.values().chain(self.runs.values());
        let stored = all.filter(|run| matches!(run.state, State::OnDisk));
        let ids: Vec<RunId> = stored.map(|run| run.id).take(PAGE).collect();
        ids.iter().for_each(|id| _ = self.remove(*id));
        ids.len() == PAGE
    }

    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    pub fn newest_first(&self, from: Bound<RunId>) -> impl Iterator<Item = (&RunId, &Run)> {
        self.runs.range((Unbounded, from)).rev()
    }

    pub fn child(&self, parent: RunId, step: &Arc<str>) -> Option<&Run> {
        self.runs.get(self.children.get(&(parent, step.clone()))?)
    }

    /// Returns a run's children in the order of their names.
    pub fn children(
        &self,
        parent: RunId,
        from: Bound<Arc<str>>,
    ) -> impl Iterator<Item = (&Arc<str>, &Run)> {
        let children = self.children.range((start_in(parent, from), Unbounded));
        let own = children.take_while(move |((its, _), _)| *its == parent);
        own.map(|((_, name), id)| (name, &self.runs[id]))
    }

    pub fn counts(&self) -> Counts {
        self.active.values().fold(Counts::default(), |sum, counts| Counts {
            under_way: sum.under_way + counts.under_way,
            waiting: sum.waiting + counts.waiting,
        })
    }

    pub fn counts_of(&self, workflow: &str) -> Counts {
        self.active.get(workflow).copied().unwrap_or_default()
    }

    pub fn count_waiting(&mut self, workflow: &str, change: isize) {
        if let Some(Counts { waiting, .. }) = self.active.get_mut(workflow) {
            *waiting = waiting.saturating_add_signed(change);
        }
    }

    pub fn begin(&mut self, id: RunId, head: Head, hold: Option<Hold>) -> Run {
        self.remove(id);
        self.active.entry(head.workflow.clone()).or_default().under_way += 1;
        let run = Run { id, head, state: State::Live(Arc::new(Live { hold, ..Live::default() })) };
        self.insert(run.clone());
        run
    }

    /// Notes that a run has had its turn in its queue.
    pub fn note_start(&mut self, id: RunId, entry: Arc<QueueEntry>) {
        if let Some(run) = self.runs.get_mut(&id) {
            run.live().inspect(|live| _ = live.started_entry.set(entry));
            run.refresh();
        }
    }

    /// Keeps a run that is not under way here.
    pub fn add_ended(&mut self, run: Run, bytes: u64) {
        self.remove(run.id);
        let queue = match run.head.durability {
            _ if self.is_key_only(&run) => &mut self.for_keys,
            Durability::None => &mut self.in_memory,
            _ if bytes > self.large_bytes => &mut self.large_on_disk,
            _ => &mut self.on_disk,
        };
        queue.add(place(run.id, &run.head), bytes);
        self.insert(run);
    }

    pub fn remove(&mut self, id: RunId) -> Option<Head> {
        let Run { head, state, .. } = self
            .runs
            .remove(&id)
            .inspect(|run| self.by_version.remove(id, &run.head))
            .or_else(|| self.key_only.remove(&id))?;
        if let Some(key) = head.key.as_ref().map(|key| (head.workflow.clone(), key.text.clone()))
            && self.keys.get(&key) == Some(&id)
        {
            self.keys.remove(&key);
        }
        if let Some(key) = head.parent.as_ref().map(|parent| (parent.run, parent.key.text.clone()))
            && self.children.get(&key) == Some(&id)
        {
            self.children.remove(&key);
        }
        if !matches!(state, State::Live(_)) {
            let Self { on_disk, large_on_disk, in_memory, for_keys, .. } = self;
            for queue in [on_disk, large_on_disk, in_memory, for_keys] {
                queue.remove(place(id, &head));
            }
            if let Some(&(_, bytes)) = self.kept_code.get(&head.version).filter(|it| it.0 == id) {
                self.count_code_of(head.version.clone(), bytes);
            }
        } else if let Some(counts) = self.active.get_mut(&head.workflow) {
            counts.under_way -= 1;
            if counts.under_way == 0 {
                self.active.remove(&head.workflow);
            }
        }
        Some(head)
    }

    /// Has the code of these versions count toward the history's size, and that of no others.
    pub fn count_code(&mut self, sizes: BTreeMap<Arc<str>, u64>) {
        for (id, bytes) in std::mem::take(&mut self.kept_code).into_values() {
            self.recount(id, |counted| counted - bytes);
        }
        sizes.into_iter().for_each(|(version, bytes)| self.count_code_of(version, bytes));
    }

    fn count_code_of(&mut self, version: Arc<str>, bytes: u64) {
        self.kept_code.remove(&version);
        if let Some(id) = self.by_version.newest_redrivable(&version) {
            self.recount(id, |counted| counted + bytes);
            self.kept_code.insert(version, (id, bytes));
        }
    }

    /// Changes what an ended run on disk counts for.
    fn recount(&mut self, id: RunId, change: impl Fn(u64) -> u64) {
        let place = place(id, &self.runs[&id].head);
        let bytes = change(self.on_disk.remove(place) + self.large_on_disk.remove(place));
        let is_large = bytes > self.large_bytes;
        (if is_large { &mut self.large_on_disk } else { &mut self.on_disk }).add(place, bytes);
    }

    /// Forgets up to a [`PAGE`] of the runs that are past the limits on size. Returns true if there
    /// may be more.
    pub fn make_room(&mut self, now: Micros) -> bool {
        for _ in 0..PAGE {
            let next = (self.on_disk.over_size(now))
                .or_else(|| self.large_on_disk.over_size_but_the_last())
                .or_else(|| self.in_memory.over_size(now));
            let Some(id) = next else { return false };
            self.forget(id, true);
        }
        true
    }

    /// Forgets up to a [`PAGE`] of the runs that are past the limit on age. Returns true if there
    /// may be more.
    pub fn expire(&mut self, now: Micros) -> bool {
        let queues = [&self.on_disk, &self.large_on_disk, &self.in_memory, &self.for_keys];
        let old = queues.into_iter().flat_map(|queue| queue.over_age(now));
        let old: Vec<RunId> = old.take(PAGE).collect();
        old.iter().for_each(|id| self.forget(*id, false));
        old.len() == PAGE
    }

    /// Returns an upper bound of what the ended runs take on disk.
    pub fn disk_bytes(&self) -> u64 {
        self.on_disk.bytes() + self.large_on_disk.bytes()
    }

    /// Returns the next [`PAGE`] of the ended runs on disk, in the order in which a full disk drops
    /// them.
    pub fn evictable(&self, after: Option<Rank>) -> Vec<Rank> {
        self.on_disk.ranked(after).merge(self.large_on_disk.ranked(after)).take(PAGE).collect()
    }

    /// Forgets a run but for its key, unless it has been redriven since it was ranked.
    pub fn evict(&mut self, rank: Rank) {
        if self
            .get(rank.id)
            .and_then(|run| run.head.ended)
            .is_some_and(|end| end.at == rank.ended_at)
        {
            self.forget(rank.id, true);
        }
    }

    /// Takes up to a [`PAGE`] of the runs that are yet to be cleared from the journal.
    pub fn take_forgotten(&mut self) -> Vec<(RunId, Option<Head>)> {
        self.forgotten.drain(..self.forgotten.len().min(PAGE)).collect()
    }

    fn forget(&mut self, id: RunId, keeps_key: bool) {
        let Some(head) = self.remove(id) else { return };
        let is_on_disk = head.durability != Durability::None || id.home != self.node;
        let stays = (keeps_key && head.key.is_some()).then_some(Head { is_key_only: true, ..head });
        if let Some(head) = stays.clone() {
            self.add_ended(Run { id, head, state: State::OnDisk }, 0);
        }
        self.forgotten.extend(is_on_disk.then_some((id, stays)));
    }

    fn insert(&mut self, run: Run) {
        if let Some(key) = &run.head.key {
            self.keys.insert((run.head.workflow.clone(), key.text.clone()), run.id);
        }
        if self.is_key_only(&run) {
            self.key_only.insert(run.id, run);
            return;
        }
        if let Some(parent) = &run.head.parent {
            self.children.insert((parent.run, parent.key.text.clone()), run.id);
        }
        self.by_version.insert(run.id, &run.head);
        self.runs.insert(run.id, run);
    }

    fn is_key_only(&self, run: &Run) -> bool {
        run.head.is_key_only || run.id.home != self.node && run.live().is_none()
    }
}

fn place(id: RunId, head: &Head) -> Place<'_> {
    Place {
        workflow: &head.workflow,
        id,
        ended_at: head.ended.map_or(head.driven_at, |ended| ended.at),
        has_failed: head.ended.is_some_and(|ended| ended.status != Status::Succeeded),
    }
}

/// Turns a bound on a name into one on `(group, name)` that starts inside the group.
fn start_in<G>(group: G, from: Bound<Arc<str>>) -> Bound<(G, Arc<str>)> {
    match from {
        Unbounded => Included((group, Arc::default())),
        from => from.map(|name| (group, name)),
    }
}

/// Looks at one [`PAGE`] of `runs`, and adds those that are wanted to `found`, up to `limit` in
/// all. Returns where the next page starts, if one is needed.
pub(crate) fn read_page<'a, K: Clone + 'a>(
    runs: impl Iterator<Item = (&'a K, &'a Run)>,
    is_wanted: impl Fn(&Run) -> bool,
    found: &mut Vec<Run>,
    limit: usize,
) -> Option<Bound<K>> {
    for ((key, run), count) in runs.zip(1..) {
        if found.len() >= limit {
            break;
        }
        found.extend(is_wanted(run).then(|| run.clone()));
        if count == PAGE {
            return Some(Bound::Excluded(key.clone()));
        }
    }
    None
}

#[cfg(test)]
mod tests;
