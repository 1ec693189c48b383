//! The runs that this node knows: all that are under way, and the ended ones that retention keeps.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use levada_journal::{Files, Journal};
use levada_proto::{Durability, NodeId, RunId};
use rustc_hash::FxHashMap;
use tokio::sync::{Mutex, Notify, SetOnce};

use crate::mailbox::{Bells, Mailbox};
use crate::shelf::{Place, Retention, Shelf};
use crate::{End, Head, Micros, Refusal, Status};

/// Each run on disk also takes some memory.
const DISK_FLOOR_BYTES: u64 = 8 << 10;
/// A run is large if it takes more than one part in this many of `Retention::bytes`.
const LARGE_SHARE: u64 = 4;
/// For runs whose durability is `none`.
const MEMORY_BYTES: u64 = 1 << 30;
const MEMORY_RUNS: u64 = 10_000;

/// A run as it was when it was looked up.
#[derive(Clone)]
pub struct Run {
    pub id: RunId,
    pub head: Head,
    pub(crate) state: State,
}

#[derive(Clone)]
pub(crate) enum State {
    Live(Arc<Live>),
    InMemory(Arc<End>),
    OnDisk,
}

/// Between a run's task and those who wait for it.
#[derive(Default)]
pub(crate) struct Live {
    pub secured: SetOnce<Result<(), Refusal>>,
    /// Why a run that is written late could not be. It may yet be secured.
    pub unwritable: SetOnce<String>,
    /// It may have finished calls whose records are yet to be written.
    pub is_behind: AtomicBool,
    /// An error if it was refused.
    pub end: SetOnce<Result<Arc<End>, Refusal>>,
    pub has_started: AtomicBool,
    pub secure_now: Notify,
    pub cancelled: SetOnce<()>,
    /// Cancelled, and not to wait for any `finally`.
    pub forced: SetOnce<()>,
    /// Its sleeps, waits and children that are under way.
    pub waits: AtomicU32,
    pub mailbox: Mutex<Mailbox>,
    pub bells: Bells,
}

impl Run {
    /// Returns once the run may be acknowledged: it is as safe as its durability says.
    pub async fn secure(&self) -> Result<(), Refusal> {
        let State::Live(live) = &self.state else { return Ok(()) };
        live.secure_now.notify_one();
        tokio::select! {
            biased;
            secured = live.secured.wait() => secured.clone(),
            why = live.unwritable.wait() => Err(Refusal::Unsecured(self.id, why.clone())),
        }
    }

    /// Returns once it has ended, and its end may be acknowledged.
    pub async fn wait(&self) -> Result<(), Refusal> {
        let State::Live(live) = &self.state else { return Ok(()) };
        live.end.wait().await.clone().map(drop)
    }

    /// It may yet end otherwise, as `wait` will show. `force` cuts its `finally` blocks short.
    pub fn cancel(&self, force: bool) {
        if let State::Live(live) = &self.state {
            _ = live.cancelled.set(());
            _ = force.then(|| live.forced.set(()));
        }
    }

    /// To stop the agent now would cut it off in the middle of its work, or lose it.
    pub(crate) fn is_busy(&self) -> bool {
        let State::Live(live) = &self.state else { return false };
        self.head.durability == Durability::None
            || live.waits.load(Ordering::Relaxed) == 0
            || live.is_behind.load(Ordering::Relaxed)
    }

    pub fn status(&self) -> Status {
        match (&self.state, self.head.ended) {
            (_, Some(ended)) => ended.status,
            (State::Live(live), _) if live.has_started.load(Ordering::Relaxed) => Status::Running,
            _ => Status::Queued,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub under_way: usize,
    /// Those of them with a sleep, a wait or a child under way.
    pub waiting: usize,
}

pub(crate) struct History {
    runs: BTreeMap<RunId, Run>,
    /// Runs that are known only for their keys: those that have made room for others, and those of
    /// other homes whose keys were handed on to this node.
    key_only: BTreeMap<RunId, Run>,
    /// By workflow and key.
    keys: FxHashMap<(Arc<str>, Arc<str>), RunId>,
    /// By parent and step.
    children: BTreeMap<(RunId, Arc<str>), RunId>,
    /// By workflow.
    active: FxHashMap<Arc<str>, Counts>,
    on_disk: Shelf,
    /// Large runs have as much room again, so that they and the others do not push each other out.
    large_on_disk: Shelf,
    in_memory: Shelf,
    /// For `key_only`, which goes by age alone.
    for_keys: Shelf,
    large_bytes: u64,
    node: NodeId,
    /// Yet to be cleared from the journal, each with the head that stays for its key.
    pub forgotten: Vec<(RunId, Option<Head>)>,
    last_serial: u64,
    last_created: Micros,
}

impl History {
    pub fn new(node: NodeId, retention: Retention) -> Self {
        Self {
            runs: BTreeMap::new(),
            key_only: BTreeMap::new(),
            keys: FxHashMap::default(),
            children: BTreeMap::new(),
            active: FxHashMap::default(),
            on_disk: Shelf::new(retention, DISK_FLOOR_BYTES),
            large_on_disk: Shelf::new(retention, 0),
            in_memory: Shelf::new(
                Retention { bytes: MEMORY_BYTES, ..retention },
                MEMORY_BYTES / MEMORY_RUNS,
            ),
            for_keys: Shelf::new(Retention { bytes: u64::MAX, ..retention }, 0),
            large_bytes: (retention.bytes / LARGE_SHARE).max(DISK_FLOOR_BYTES),
            node,
            forgotten: Vec::new(),
            last_serial: 0,
            last_created: 0,
        }
    }

    /// Gives the runs that must go on.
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
                None if id.home == node => unended.push(self.begin(id, head)),
                _ => self.shelve(Run { id, head, state: State::OnDisk }, journal.bytes_of(id)),
            }
        }
        let is_known = |id: &RunId| self.runs.contains_key(id) || self.key_only.contains_key(id);
        let strays = journal.runs().into_iter().filter(|id| !is_known(id));
        self.forgotten = strays.map(|id| (id, None)).collect();
        unended
    }

    /// And a time of creation, which rises with it even if the clock does not.
    pub fn next_serial(&mut self, now: Micros) -> (u64, Micros) {
        (self.last_serial, self.last_created) =
            (self.last_serial + 1, now.max(self.last_created + 1));
        (self.last_serial, self.last_created)
    }

    pub fn get(&self, id: RunId) -> Option<&Run> {
        self.runs.get(&id)
    }

    pub fn with_key(&self, workflow: &Arc<str>, key: &Arc<str>) -> Option<&Run> {
        let id = self.keys.get(&(workflow.clone(), key.clone()))?;
        self.runs.get(id).or(self.key_only.get(id))
    }

    /// Every run that has a key, also those of which nothing else is kept here.
    pub fn with_keys(&self) -> impl Iterator<Item = &Run> {
        self.runs.values().chain(self.key_only.values()).filter(|run| run.head.key.is_some())
    }

    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &Run> {
        self.runs.values().rev()
    }

    pub fn child(&self, parent: RunId, step: &Arc<str>) -> Option<&Run> {
        self.runs.get(self.children.get(&(parent, step.clone()))?)
    }

    pub fn children(&self, parent: RunId) -> impl Iterator<Item = &Run> {
        let from_here = self.children.range((parent, Arc::default())..);
        from_here.take_while(move |(key, _)| key.0 == parent).map(|(_, id)| &self.runs[id])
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

    pub fn begin(&mut self, id: RunId, head: Head) -> Run {
        self.remove(id);
        self.active.entry(head.workflow.clone()).or_default().under_way += 1;
        let run = Run { id, head, state: State::Live(Arc::default()) };
        self.insert(run.clone());
        run
    }

    /// Keeps a run that is not under way here.
    pub fn shelve(&mut self, run: Run, bytes: u64) {
        self.remove(run.id);
        let shelf = match run.head.durability {
            _ if self.is_key_only(&run) => &mut self.for_keys,
            Durability::None => &mut self.in_memory,
            _ if bytes > self.large_bytes => &mut self.large_on_disk,
            _ => &mut self.on_disk,
        };
        shelf.add(place(run.id, &run.head), bytes);
        self.insert(run);
    }

    pub fn remove(&mut self, id: RunId) -> Option<Head> {
        let Run { head, state, .. } =
            self.runs.remove(&id).or_else(|| self.key_only.remove(&id))?;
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
            for shelf in [on_disk, large_on_disk, in_memory, for_keys] {
                shelf.remove(place(id, &head));
            }
        } else if let Some(counts) = self.active.get_mut(&head.workflow) {
            counts.under_way -= 1;
            if counts.under_way == 0 {
                self.active.remove(&head.workflow);
            }
        }
        Some(head)
    }

    pub fn make_room(&mut self, now: Micros) {
        while let Some(id) = (self.on_disk.over_size(now))
            .or_else(|| self.large_on_disk.over_size_but_the_last())
            .or_else(|| self.in_memory.over_size(now))
        {
            self.forget(id, true);
        }
    }

    /// Forgets runs that take `wanted` bytes of the disk, the oldest successes first. If all of them
    /// together take less, it forgets none, and returns false.
    pub fn free_disk(&mut self, wanted: u64, bytes_of: impl Fn(RunId) -> u64) -> bool {
        if self.on_disk.bytes() + self.large_on_disk.bytes() < wanted {
            return false;
        }
        let mut runs: Vec<_> = self.on_disk.runs().chain(self.large_on_disk.runs()).collect();
        runs.sort_unstable();
        let mut freed = 0;
        let Some(last) = runs.iter().position(|(_, _, id)| {
            freed += bytes_of(*id);
            freed >= wanted
        }) else {
            return false;
        };
        runs[..=last].iter().for_each(|(_, _, id)| self.forget(*id, true));
        true
    }

    pub fn take_forgotten(&mut self, now: Micros) -> Vec<(RunId, Option<Head>)> {
        let shelves = [&self.on_disk, &self.large_on_disk, &self.in_memory, &self.for_keys];
        let old = shelves.map(|shelf| shelf.over_age(now));
        old.into_iter().flatten().for_each(|id| self.forget(id, false));
        self.make_room(now);
        std::mem::take(&mut self.forgotten)
    }

    fn forget(&mut self, id: RunId, keeps_key: bool) {
        let Some(head) = self.remove(id) else { return };
        let is_on_disk = head.durability != Durability::None || id.home != self.node;
        let stays = (keeps_key && head.key.is_some()).then_some(Head { is_key_only: true, ..head });
        if let Some(head) = stays.clone() {
            self.shelve(Run { id, head, state: State::OnDisk }, 0);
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
        self.runs.insert(run.id, run);
    }

    fn is_key_only(&self, run: &Run) -> bool {
        run.head.is_key_only || run.id.home != self.node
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
