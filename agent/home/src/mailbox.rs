//! A run's signals. Each is on disk before it is acknowledged, and is taken by one `wait`.
//!
//! The commit that records a wait's value marks its signal as taken by that step. Under `step`
//! durability that is for good. Otherwise the signal stays until the run ends, and goes back into its
//! queue if a recovery does the wait again.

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
    /// The key of the `wait` that has taken it. Format 1 may not say for one that is spent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    taken_by: Option<String>,
    /// Only if the run is not durable.
    #[serde(skip)]
    payload: Value,
}

impl Letter {
    /// None if nothing of it need be kept.
    fn taken(&self, step: &str, is_for_good: bool) -> Option<Self> {
        let letter = Self { taken_by: Some(step.to_owned()), ..self.clone() };
        match is_for_good {
            true => self.key.is_some().then_some(Self { is_spent: true, bytes: 0, ..letter }),
            false => Some(letter),
        }
    }
}

/// By its present key, the key that each record which is kept will have.
type Moves<'a> = FxHashMap<&'a str, &'a str>;

#[derive(Default)]
pub(crate) struct Mailbox {
    letters: BTreeMap<u64, Letter>,
    /// Those not yet taken, by name.
    queues: FxHashMap<Arc<str>, VecDeque<u64>>,
    /// By name and key.
    digests: FxHashMap<(Arc<str>, Arc<str>), [u8; 32]>,
    /// In this epoch, of a run that is not durable.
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

    /// What marks it on disk as taken by this step.
    pub fn taking(&self, number: u64, step: &str, is_for_good: bool) -> Vec<Change> {
        let letter = match self.letters[&number].taken(step, is_for_good) {
            Some(letter) => put_letter(number, &letter),
            None => Change::Clear(Slot::Signal(number)),
        };
        let payload = is_for_good.then_some(Change::Clear(Slot::SignalPayload(number)));
        [letter].into_iter().chain(payload).collect()
    }

    /// The same here, once that is committed. It must be the first of its name.
    pub fn note_taken(&mut self, number: u64, step: &str, is_for_good: bool) {
        self.dequeue(number);
        let letter = self.letters.remove(&number).expect("it was in a queue");
        self.bytes -= letter.bytes;
        if let Some(letter) = letter.taken(step, is_for_good) {
            self.bytes += letter.bytes;
            self.letters.insert(number, letter);
        }
    }

    /// Puts back the signals of waits whose records are not among `moves`. Load it anew once these
    /// are committed.
    pub fn changes_for_recovery(&self, moves: &Moves) -> Vec<Change> {
        let is_free = |letter: &Letter| {
            !letter.is_spent && letter.taken_by.as_deref().is_some_and(|by| !moves.contains_key(by))
        };
        let free = self.letters.iter().filter(|(_, letter)| is_free(letter));
        free.map(|(number, letter)| {
            put_letter(*number, &Letter { taken_by: None, ..letter.clone() })
        })
        .collect()
    }

    /// Forgets the signals of waits that will be done again, so that their keys can bring new ones.
    /// With `frees_all`, it also forgets the spent signals of format 1, which do not name their wait.
    pub fn changes_for_redrive(&self, moves: &Moves, frees_all: bool) -> Vec<Change> {
        let changes = self.letters.iter().flat_map(|(&number, letter)| {
            let forget = [Slot::Signal(number), Slot::SignalPayload(number)].map(Change::Clear);
            match letter.taken_by.as_deref().map(|by| (by, moves.get(by))) {
                Some((by, Some(to))) if by != *to => {
                    let moved = Letter { taken_by: Some((*to).to_owned()), ..letter.clone() };
                    vec![put_letter(number, &moved)]
                }
                Some((_, None)) => forget.into(),
                None if letter.is_spent && frees_all => forget.into(),
                _ => Vec::new(),
            }
        });
        changes.collect()
    }

    pub fn close(&mut self) {
        self.is_closed = true;
    }

    fn insert(&mut self, number: u64, letter: Letter) {
        if let Some(key) = &letter.key {
            self.digests.insert((letter.name.clone(), key.text.clone()), key.digest);
        }
        if !letter.is_spent && letter.taken_by.is_none() {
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
        let (is_spent, taken_by) = (false, None);
        let letter = Letter { name, key, sent_at, bytes, is_spent, taken_by, payload: Value::Null };
        if journal.is_some() {
            let put =
                payload::put_value(Slot::SignalPayload(number), std::mem::take(&mut payload)).await;
            self.commit(run.id, vec![put_letter(number, &letter), put]).await.map_err(unwritten)?;
        }
        let bell = live.bells.of(&letter.name);
        mailbox.insert(number, Letter { payload, ..letter });
        bell.notify_waiters();
        Ok(())
    }
}
