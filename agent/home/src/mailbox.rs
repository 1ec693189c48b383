//! A run's signals. Each is on disk before it is acknowledged, and is taken by one `wait`.
//!
//! Under `step` durability, the commit that records a wait's value removes its signal. Otherwise a
//! signal stays until the run ends, and each epoch takes it anew, as it may reach other waits.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, Weak};

use levada_journal::{Change, Files, Journal, Slot};
use levada_proto::{RunId, Value};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};

use crate::history::{Live, Run, State};
use crate::{Home, Host, Key, Micros, Refusal, payload};

const MAX_SIGNALS: usize = 10_000;
const MAX_BYTES: u64 = 64 << 20;

pub(crate) fn limits() -> String {
    format!("a run may keep {MAX_SIGNALS} signals, of {} MiB in all", MAX_BYTES >> 20)
}

pub struct Signal {
    pub name: Arc<str>,
    pub key: Option<Key>,
    pub payload: Value,
}

/// Stored as JSON, so a new field needs a default.
#[derive(Clone, Serialize, Deserialize)]
struct Letter {
    name: Arc<str>,
    key: Option<Key>,
    sent_at: Micros,
    bytes: u64,
    /// It is kept only for its key.
    is_spent: bool,
    /// Only if the run is not durable.
    #[serde(skip)]
    payload: Value,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    letters: BTreeMap<u64, Letter>,
    /// Those not yet taken, by name.
    queues: FxHashMap<Arc<str>, VecDeque<u64>>,
    /// By name and key.
    digests: FxHashMap<(Arc<str>, Arc<str>), [u8; 32]>,
    /// In this epoch, where that is not on record.
    taken: Vec<u64>,
    next_number: u64,
    bytes: u64,
    is_loaded: bool,
    is_closed: bool,
}

impl Mailbox {
    pub async fn load(
        &mut self,
        journal: Option<&Journal<impl Files>>,
        run: RunId,
    ) -> io::Result<()> {
        let Some(journal) = journal.filter(|_| !self.is_loaded) else { return Ok(()) };
        for slot in journal.slots(run, Slot::Signal(self.next_number)) {
            let Slot::Signal(number) = slot else { break };
            let bytes = journal.read(run, slot).await?.unwrap_or_default();
            self.insert(number, serde_json::from_slice(&bytes)?);
        }
        self.is_loaded = true;
        Ok(())
    }

    /// The first of that name, if it was sent in time, with its payload unless that is on disk.
    pub fn first(&self, name: &str, deadline: Micros) -> Option<(u64, Value)> {
        let number = *self.queues.get(name)?.front()?;
        let letter = &self.letters[&number];
        (letter.sent_at <= deadline).then(|| (number, letter.payload.clone()))
    }

    /// For this epoch. It must be the first of its name.
    pub fn take(&mut self, number: u64) {
        self.dequeue(number);
        self.taken.push(number);
    }

    pub fn begin_epoch(&mut self) {
        for number in std::mem::take(&mut self.taken).into_iter().rev() {
            self.queues.entry(self.letters[&number].name.clone()).or_default().push_front(number);
        }
    }

    /// What takes it for good, on disk.
    pub fn spending(&self, number: u64) -> [Change; 2] {
        let spent = Letter { is_spent: true, bytes: 0, ..self.letters[&number].clone() };
        let letter = match spent.key {
            Some(_) => put_letter(number, &spent),
            None => Change::Clear(Slot::Signal(number)),
        };
        [letter, Change::Clear(Slot::SignalPayload(number))]
    }

    /// The same here, once that is committed. It must be the first of its name.
    pub fn spend(&mut self, number: u64) {
        self.dequeue(number);
        let letter = self.letters.remove(&number).expect("it was in a queue");
        self.bytes -= letter.bytes;
        if letter.key.is_some() {
            self.letters.insert(number, Letter { is_spent: true, bytes: 0, ..letter });
        }
    }

    pub fn close(&mut self) {
        self.is_closed = true;
    }

    /// So that a redrive is not given these again.
    pub fn spending_of_taken(&self) -> impl Iterator<Item = Change> {
        self.taken.iter().flat_map(|number| self.spending(*number))
    }

    fn insert(&mut self, number: u64, letter: Letter) {
        if let Some(key) = &letter.key {
            self.digests.insert((letter.name.clone(), key.text.clone()), key.digest);
        }
        if !letter.is_spent {
            self.queues.entry(letter.name.clone()).or_default().push_back(number);
        }
        (self.bytes, self.next_number) = (self.bytes + letter.bytes, number + 1);
        self.letters.insert(number, letter);
    }

    fn dequeue(&mut self, number: u64) {
        let name = &self.letters[&number].name;
        if self
            .queues
            .get_mut(name)
            .is_some_and(|queue| queue.pop_front().is_some() && queue.is_empty())
        {
            self.queues.remove(name);
        }
    }
}

/// By a signal's name, what wakes those who wait for it.
#[derive(Default)]
pub(crate) struct Bells(parking_lot::Mutex<FxHashMap<Arc<str>, Weak<Notify>>>);

impl Bells {
    pub fn of(&self, name: &str) -> Arc<Notify> {
        let mut bells = self.0.lock();
        if bells.len() == bells.capacity() {
            bells.retain(|_, bell| bell.strong_count() > 0);
        }
        let bell = bells.get(name).and_then(Weak::upgrade).unwrap_or_default();
        bells.insert(name.into(), Arc::downgrade(&bell));
        bell
    }
}

fn put_letter(number: u64, letter: &Letter) -> Change {
    Change::Put(
        Slot::Signal(number),
        vec![serde_json::to_vec(letter).expect("it is plain data").into()],
    )
}

impl<H: Host> Home<H> {
    /// Returns once it may be acknowledged. If this is dropped, it is still sent whole or not at all.
    pub async fn signal(self: &Arc<Self>, run: Run, signal: Signal) -> Result<(), Refusal> {
        let (home, (done, outcome)) = (self.clone(), oneshot::channel());
        let State::Live(live) = run.state.clone() else { return Err(Refusal::Ended) };
        run.secure().await?;
        self.host.spawn(async move { _ = done.send(home.post(&run, &live, signal).await) });
        outcome.await.unwrap_or_else(|_| Err(Refusal::Disk("the agent is stopping".into())))
    }

    async fn post(&self, run: &Run, live: &Live, signal: Signal) -> Result<(), Refusal> {
        let Signal { name, key, mut payload } = signal;
        let (journal, mut mailbox) =
            (self.journal_for(run.head.durability), live.mailbox.lock().await);
        let unwritten = |error: io::Error| Refusal::Disk(error.to_string());
        if mailbox.is_closed {
            return Err(Refusal::Ended);
        }
        mailbox.load(journal, run.id).await.map_err(unwritten)?;
        if let Some(key) = &key
            && let Some(digest) = mailbox.digests.get(&(name.clone(), key.text.clone()))
        {
            return (*digest == key.digest).then_some(()).ok_or(Refusal::SignalKeyReused);
        }
        let (number, bytes) = (mailbox.next_number, payload.weight().total_bytes());
        if mailbox.letters.len() >= MAX_SIGNALS || mailbox.bytes + bytes > MAX_BYTES {
            return Err(Refusal::MailboxFull);
        }
        let sent_at = self.host.clock();
        let letter = Letter { name, key, sent_at, bytes, is_spent: false, payload: Value::Null };
        if let Some(journal) = journal {
            let put =
                payload::put_value(Slot::SignalPayload(number), std::mem::take(&mut payload)).await;
            journal
                .commit(run.id, vec![put_letter(number, &letter), put])
                .await
                .map_err(unwritten)?;
        }
        let bell = live.bells.of(&letter.name);
        mailbox.insert(number, Letter { payload, ..letter });
        bell.notify_waiters();
        Ok(())
    }
}
