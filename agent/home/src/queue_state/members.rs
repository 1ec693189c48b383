//! This home's runs in the queues of one workflow, and what it has yet to tell or ask about them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use levada_proto::NodeId;
use levada_workflow::{Queue, WhenFull};
use tokio::sync::{Notify, SetOnce};

use crate::pacing::PAGE;
use crate::queues::{Answer, Joining, Stage, Update};
use crate::record::Micros;
use crate::run::Run;

/// What a run's task learns of its entry.
#[derive(Default)]
pub(crate) struct Member {
    /// Set once the coordinator has answered: true if the entry is on its disk, and false if `skip`
    /// has refused it.
    pub has_joined: SetOnce<bool>,
    pub is_due: SetOnce<()>,
}

struct Known {
    run: Run,
    queue: Queue,
    stage: Stage,
    member: Arc<Member>,
}

impl Known {
    /// Returns true if the run waits for its turn, or may be replaced.
    fn watches(&self) -> bool {
        self.stage != Stage::Started || self.queue.when_full == WhenFull::Replace
    }
}

#[derive(Default)]
pub(crate) struct Members {
    by_entry: BTreeMap<u64, Known>,
    /// The entries that the coordinator may lack, oldest first.
    joining: BTreeSet<(Micros, u64)>,
    leaving: Vec<u64>,
    /// How many runs watch each queue.
    watchers: BTreeMap<Queue, usize>,
    /// The queues to ask about next.
    to_watch: BTreeSet<Queue>,
    /// The coordinator that was last asked, and since when it has been that.
    coordinator: Option<(NodeId, u64)>,
    /// Wakes the task that watches the queues.
    pub wake: Arc<Notify>,
}

impl Members {
    pub fn add(&mut self, run: Run, may_be_refused: bool) -> Arc<Member> {
        let entry = run.head.entry.clone().expect("the run has one");
        let stage = match entry.started_at {
            Some(_) => Stage::Started,
            None if may_be_refused => Stage::New,
            None => Stage::Waiting,
        };
        self.joining.insert((run.head.driven_at, entry.id));
        let known = Known { run, queue: entry.queue.clone(), stage, member: Arc::default() };
        if known.watches() {
            *self.watchers.entry(known.queue.clone()).or_default() += 1;
        }
        let member = known.member.clone();
        self.by_entry.insert(entry.id, known);
        self.look_at(&entry.queue.name);
        member
    }

    pub fn remove(&mut self, entry: u64, leaves_queue: bool) {
        let Some(known) = self.by_entry.remove(&entry) else { return };
        self.joining.remove(&(known.run.head.driven_at, entry));
        if known.watches() {
            self.unwatch(&known.queue);
        }
        self.leaving.extend(leaves_queue.then_some(entry));
        self.look_at(&known.queue.name);
    }

    /// Notes that a run is on record. Under `replace` the coordinator must hear that, since only then
    /// does the run take another's place.
    pub fn note_accepted(&mut self, entry: u64) {
        let Some(Known { run, queue, .. }) = self.by_entry.get(&entry) else { return };
        let (name, replaces) = (queue.name.clone(), queue.when_full == WhenFull::Replace);
        self.joining.extend(replaces.then_some((run.head.driven_at, entry)));
        self.look_at(&name);
    }

    /// Has the next update ask about a queue, under each version's rules for it.
    fn look_at(&mut self, name: &Arc<str>) {
        let first = Queue { name: name.clone(), limit: 0, when_full: WhenFull::Queue };
        let queues = self.watchers.range(first..).map(|(queue, _)| queue);
        self.to_watch.extend(queues.take_while(|queue| queue.name == *name).cloned());
        self.wake.notify_one();
    }

    /// Has the next updates ask about every queue.
    pub fn look_at_all(&mut self) {
        self.to_watch.extend(self.watchers.keys().cloned());
    }

    pub fn watched_queues(&self) -> usize {
        self.watchers.len()
    }

    fn unwatch(&mut self, queue: &Queue) {
        let count = self.watchers.get_mut(queue).expect("the run was counted");
        *count -= 1;
        if *count == 0 {
            self.watchers.remove(queue);
            self.to_watch.remove(queue);
        }
    }

    pub fn is_finished(&self) -> bool {
        self.by_entry.is_empty() && self.leaving.is_empty()
    }

    /// Tells a new coordinator of every entry again, since the former one may have been removed.
    pub fn follow(&mut self, coordinator: (NodeId, u64)) {
        if self.coordinator.replace(coordinator).is_some_and(|former| former != coordinator) {
            let all = self.by_entry.iter().map(|(entry, known)| (known.run.head.driven_at, *entry));
            self.joining = all.collect();
        }
    }

    /// Takes a page of what is to be told and asked. Returns None if there is nothing. A database
    /// learns of entries with their runs, and so is only asked.
    pub fn take_update(&mut self, workflow: &Arc<str>, only_asks: bool) -> Option<Update> {
        if only_asks {
            (self.joining, self.leaving) = Default::default();
        }
        let joining = Vec::from_iter(self.joining.iter().take(PAGE).map(|&(_, entry)| {
            let Known { run, queue, stage, .. } = &self.by_entry[&entry];
            Joining { entry, run: run.id, queue: queue.clone(), stage: *stage }
        }));
        let mut watched = BTreeSet::from_iter((0..PAGE).map_while(|_| self.to_watch.pop_first()));
        watched.extend(joining.iter().map(|it| it.queue.clone()));
        let (leaving, watched) = (std::mem::take(&mut self.leaving), Vec::from_iter(watched));
        (!leaving.is_empty() || !watched.is_empty()).then(|| Update {
            workflow: workflow.clone(),
            leaving,
            joining,
            watched,
        })
    }

    /// Tells the runs what the answer to an update means for them.
    pub fn hear(&mut self, update: &Update, answer: Answer, may_start: bool) {
        for Joining { entry, .. } in &update.joining {
            let Some(known) = self.by_entry.get_mut(entry) else { continue };
            self.joining.remove(&(known.run.head.driven_at, *entry));
            _ = known.member.has_joined.set(!answer.absent.contains(entry));
            if known.stage == Stage::New {
                known.stage = Stage::Waiting;
            }
        }
        for (queue, turns) in update.watched.iter().zip(answer.turns) {
            let replaced = turns.replaced.iter().filter_map(|entry| self.by_entry.get(entry));
            replaced
                .filter(|known| known.queue == *queue)
                .for_each(|known| known.run.cancel_as_replaced());
            for entry in turns.due.iter().filter(|_| may_start) {
                self.start(*entry, queue);
            }
        }
    }

    fn start(&mut self, entry: u64, queue: &Queue) {
        let Some(known) = self.by_entry.get_mut(&entry) else { return };
        let is_joining = self.joining.contains(&(known.run.head.driven_at, entry));
        if known.queue != *queue || known.stage == Stage::Started || is_joining {
            return;
        }
        known.stage = Stage::Started;
        _ = known.member.is_due.set(());
        if !known.watches() {
            self.unwatch(queue);
        }
    }
}
