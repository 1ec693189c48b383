//! A run's signals. Each is on disk before it is acknowledged, and is taken by one `wait`.
//!
//! The commit that records a wait's value marks its signal as taken by that step. Under `step`
//! durability that is for good. Otherwise the signal stays until the run ends, and goes back into
//! its queue if a recovery does the wait again.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, Weak};

use levada_journal::{Change, Slot};
use levada_proto::Value;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::host::Host;
use crate::key::Key;
use crate::record::Micros;
use crate::slots::Slots;

/// A signal in a run's mailbox. It is stored as JSON, so a new field needs a default.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct QueuedSignal {
    pub name: Arc<str>,
    pub key: Option<Key>,
    pub sent_at: Micros,
    pub bytes: u64,
    /// True if the signal has been taken for good, and is kept only for its key.
    pub is_spent: bool,
    /// The key of the `wait` that has taken the signal. Format 1 may lack this for a spent signal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub taken_by: Option<String>,
    /// The payload, if the run is not durable. Otherwise the payload is on disk.
    #[serde(skip)]
    pub payload: Value,
}

impl QueuedSignal {
    /// Returns the signal as it is once `step` has taken it, or None if nothing of it need be kept.
    fn taken(&self, step: &str, is_for_good: bool) -> Option<Self> {
        let queued = Self { taken_by: Some(step.to_owned()), ..self.clone() };
        match is_for_good {
            true => self.key.is_some().then_some(Self { is_spent: true, bytes: 0, ..queued }),
            false => Some(queued),
        }
    }
}

/// Maps the present key of each `wait` whose record is kept to the key that it will have.
type Moves = FxHashMap<String, String>;

#[derive(Default)]
pub(crate) struct Mailbox {
    /// The run's signals, by number.
    pub signals: BTreeMap<u64, QueuedSignal>,
    /// The numbers of the signals that are not yet taken, by name.
    queues: FxHashMap<Arc<str>, VecDeque<u64>>,
    /// The digest of each payload that was sent with an idempotency key, by name and key.
    pub digests: FxHashMap<(Arc<str>, Arc<str>), [u8; 32]>,
    /// The signals that have been taken in this epoch, if the run is not durable.
    taken: Vec<u64>,
    pub next_number: u64,
    pub bytes: u64,
    is_loaded: bool,
    pub is_closed: bool,
}

impl Mailbox {
    /// Reads the signals of a durable run from its slots, unless that has been done.
    pub async fn load(&mut self, slots: Option<Slots<'_, impl Host>>) -> io::Result<()> {
        let Some(slots) = slots.filter(|_| !self.is_loaded) else { return Ok(()) };
        let is_signal = |slot: &Slot| matches!(slot, Slot::Signal(_));
        for slot in slots.list(Slot::Signal(self.next_number), is_signal).await? {
            let Slot::Signal(number) = slot else { break };
            let bytes = slots.read(slot).await?.unwrap_or_default();
            self.insert(number, serde_json::from_slice(&bytes)?);
        }
        self.is_loaded = true;
        Ok(())
    }

    /// Returns the number of the first queued signal of that name, if it was sent by `deadline`,
    /// and its payload unless that is on disk.
    pub fn first(&self, name: &str, deadline: Micros) -> Option<(u64, Value)> {
        let number = *self.queues.get(name)?.front()?;
        let queued = &self.signals[&number];
        (queued.sent_at <= deadline).then(|| (number, queued.payload.clone()))
    }

    /// Takes a signal for this epoch only. It must be the first of its name.
    pub fn take(&mut self, number: u64) {
        self.dequeue(number);
        self.taken.push(number);
    }

    /// Puts the signals that the last epoch took back in their queues.
    pub fn begin_epoch(&mut self) {
        for number in std::mem::take(&mut self.taken).into_iter().rev() {
            self.queues.entry(self.signals[&number].name.clone()).or_default().push_front(number);
        }
    }

    /// Returns the changes that mark a signal on disk as taken by this step.
    pub fn taking(&self, number: u64, step: &str, is_for_good: bool) -> Vec<Change> {
        let queued = match self.signals[&number].taken(step, is_for_good) {
            Some(queued) => put_signal(number, &queued),
            None => Change::Clear(Slot::Signal(number)),
        };
        let payload = is_for_good.then_some(Change::Clear(Slot::SignalPayload(number)));
        [queued].into_iter().chain(payload).collect()
    }

    /// Marks a signal as taken in memory, once the changes of `taking` are committed. It must be
    /// the first of its name.
    pub fn note_taken(&mut self, number: u64, step: &str, is_for_good: bool) {
        self.dequeue(number);
        let queued = self.signals.remove(&number).expect("it was in a queue");
        self.bytes -= queued.bytes;
        if let Some(queued) = queued.taken(step, is_for_good) {
            self.bytes += queued.bytes;
            self.signals.insert(number, queued);
        }
    }

    /// Returns the changes that put back the signals of waits whose records are not among `moves`.
    /// Load the mailbox anew once they are committed.
    pub fn changes_for_recovery(&self, moves: &Moves) -> Vec<Change> {
        let is_free = |queued: &QueuedSignal| {
            !queued.is_spent && queued.taken_by.as_deref().is_some_and(|by| !moves.contains_key(by))
        };
        let free = self.signals.iter().filter(|(_, queued)| is_free(queued));
        free.map(|(number, queued)| {
            put_signal(*number, &QueuedSignal { taken_by: None, ..queued.clone() })
        })
        .collect()
    }

    /// Returns the changes that forget the signals of waits that will be done again, so that their
    /// keys can bring new ones. With `frees_all`, they also forget the spent signals of format 1,
    /// which do not name their wait.
    pub fn changes_for_redrive(&self, moves: &Moves, frees_all: bool) -> Vec<Change> {
        let changes = self.signals.iter().flat_map(|(&number, queued)| {
            let forget = [Slot::Signal(number), Slot::SignalPayload(number)].map(Change::Clear);
            match queued.taken_by.as_deref().map(|by| (by, moves.get(by))) {
                Some((by, Some(to))) if by != to => {
                    let moved = QueuedSignal { taken_by: Some(to.clone()), ..queued.clone() };
                    vec![put_signal(number, &moved)]
                }
                Some((_, None)) => forget.into(),
                None if queued.is_spent && frees_all => forget.into(),
                _ => Vec::new(),
            }
        });
        changes.collect()
    }

    pub fn close(&mut self) {
        self.is_closed = true;
    }

    pub fn insert(&mut self, number: u64, queued: QueuedSignal) {
        if let Some(key) = &queued.key {
            self.digests.insert((queued.name.clone(), key.text.clone()), key.digest);
        }
        if !queued.is_spent && queued.taken_by.is_none() {
            self.queues.entry(queued.name.clone()).or_default().push_back(number);
        }
        (self.bytes, self.next_number) = (self.bytes + queued.bytes, number + 1);
        self.signals.insert(number, queued);
    }

    fn dequeue(&mut self, number: u64) {
        let name = &self.signals[&number].name;
        if self
            .queues
            .get_mut(name)
            .is_some_and(|queue| queue.pop_front().is_some() && queue.is_empty())
        {
            self.queues.remove(name);
        }
    }
}

/// The wakers of the steps that wait for signals, by the signal's name.
#[derive(Default)]
pub(crate) struct SignalWakers(parking_lot::Mutex<FxHashMap<Arc<str>, Weak<Notify>>>);

impl SignalWakers {
    pub fn of(&self, name: &str) -> Arc<Notify> {
        let mut wakers = self.0.lock();
        if wakers.len() == wakers.capacity() {
            wakers.retain(|_, waker| waker.strong_count() > 0);
        }
        let waker = wakers.get(name).and_then(Weak::upgrade).unwrap_or_default();
        wakers.insert(name.into(), Arc::downgrade(&waker));
        waker
    }
}

pub(crate) fn put_signal(number: u64, queued: &QueuedSignal) -> Change {
    Change::Put(
        Slot::Signal(number),
        vec![serde_json::to_vec(queued).expect("it is plain data").into()],
    )
}
