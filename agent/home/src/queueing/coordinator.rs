//! A coordinator's side of the queues, in a cluster without a database.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use levada_journal::{Change, Slot};
use levada_proto::{NodeId, RunId};
use parking_lot::Mutex;
use tokio::task::coop::consume_budget;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use crate::home::Home;
use crate::host::Host;
use crate::pacing::PAGE;
use crate::queue_state::Table;
use crate::queues::{Answer, Listed, Question, Update};
use crate::record::QUEUE_TABLE;
use crate::shared::MOVING_IN;

/// The pause between two searches for stale entries. It grows by as much for each `PAGE` of entries.
const SWEEP_PAUSE: Duration = Duration::from_secs(1);
/// How long another node may take to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

impl<H: Host> Home<H> {
    /// Answers another node, or this one, about queues.
    pub async fn answer(&self, question: Question) -> io::Result<Answer> {
        let table = self.coordinated.table.wait().await;
        if self.has_left_journal() {
            return Err(io::Error::other(MOVING_IN));
        }
        match question {
            Question::Update(update) => self.apply(table, update).await,
            Question::Stale(entries) => {
                let history = self.history.lock();
                let is_stale = |(run, entry): &(RunId, u64)| {
                    let head = history.get(*run).map(|run| &run.head);
                    let own = head.filter(|it| it.ended.is_none()).and_then(|it| it.entry.as_ref());
                    own.is_none_or(|own| own.id != *entry)
                };
                let absent = entries.into_iter().filter(is_stale).map(|(_, entry)| entry).collect();
                Ok(Answer { absent, turns: Vec::new() })
            }
        }
    }

    pub(super) async fn ask(&self, node: NodeId, question: Question) -> io::Result<Answer> {
        if node == self.options.node {
            return self.answer(question).await;
        }
        timeout(ANSWER_TIMEOUT, self.host.ask_peer(node, question)).await?
    }

    fn has_left_journal(&self) -> bool {
        self.session.get().is_some_and(|session| session.is_journal_closed.load(Relaxed))
    }

    async fn apply(&self, table: &Mutex<Table>, update: Update) -> io::Result<Answer> {
        let Update { workflow, leaving, joining, watched } = update;
        let check = || match self.host.coordinator(&workflow) {
            Some((node, _)) if node == self.options.node => Ok(()),
            _ => Err(io::Error::other("its queues are moving to another node")),
        };
        check()?;
        let mut absent = Vec::new();
        {
            let mut table = table.lock();
            leaving.into_iter().for_each(|entry| table.remove(entry));
            absent
                .extend(joining.iter().filter(|it| !table.join(&workflow, it)).map(|it| it.entry));
        }
        self.write_entries(table, joining.iter().map(|it| it.entry).collect()).await?;
        check()?;
        let table = table.lock();
        Ok(Answer { absent, turns: watched.iter().map(|queue| table.turns(queue)).collect() })
    }

    /// Writes those of the entries that are not on disk yet.
    async fn write_entries(&self, table: &Mutex<Table>, mut entries: Vec<u64>) -> io::Result<()> {
        let puts = {
            let table = table.lock();
            entries.retain(|entry| table.unwritten.contains(entry));
            let listed = entries.iter().filter_map(|entry| table.get(*entry));
            Vec::from_iter(listed.map(|listed| Change::Put(listed.slot(), Vec::new())))
        };
        if !puts.is_empty() {
            self.coordinated.has_grown.notify_one();
            self.commit(QUEUE_TABLE, None, &puts).await?;
            let mut table = table.lock();
            entries.iter().for_each(|entry| _ = table.unwritten.remove(entry));
        }
        Ok(())
    }

    /// Lists a workflow's entries. Call it once this node takes no more of them.
    pub(crate) async fn entries_of(&self, workflow: &str) -> Vec<Listed> {
        let mut entries = self.all_entries().await;
        entries.retain(|listed| *listed.workflow == *workflow);
        entries
    }

    async fn all_entries(&self) -> Vec<Listed> {
        let (table, mut entries) = (self.coordinated.table.wait().await, Vec::<Listed>::new());
        loop {
            let before = entries.len();
            let first = entries.last().map_or(0, |last| last.entry + 1);
            entries.extend(table.lock().from(first).take(PAGE).cloned());
            if entries.len() < before + PAGE {
                return entries;
            }
            yield_now().await;
        }
    }

    /// Stores the entries that a former coordinator has handed on. Returns once they are on disk.
    pub(crate) async fn take_entries(&self, entries: Vec<Listed>) -> io::Result<()> {
        let table = self.coordinated.table.wait().await;
        for page in entries.chunks(PAGE) {
            for listed in page {
                let mut table = table.lock();
                table.insert(listed.clone());
                table.unwritten.insert(listed.entry);
            }
            self.write_entries(table, page.iter().map(|listed| listed.entry).collect()).await?;
        }
        Ok(())
    }

    /// Reads the entries from the journal, and then removes stale ones for as long as the journal is
    /// in use. An entry is stale if its run has ended, or was never accepted, and its home could
    /// not say so.
    pub(crate) async fn coordinate(self: Arc<Self>) {
        let mut table = Table::default();
        if let Some(journal) = &self.journal {
            for slot in journal.slots(QUEUE_TABLE, Slot::Head).await {
                consume_budget().await;
                Listed::of_slot(&slot).into_iter().for_each(|listed| table.insert(listed));
            }
        }
        _ = self.coordinated.table.set(table.into());
        let table = self.coordinated.table.wait().await;
        while !self.has_left_journal() {
            self.sweep(table).await;
            let (count, has_left) = {
                let table = table.lock();
                (table.len(), !table.left.is_empty())
            };
            if count == 0 && !has_left {
                self.coordinated.has_grown.notified().await;
            }
            sleep(SWEEP_PAUSE * (1 + count / PAGE) as u32).await;
        }
    }

    async fn sweep(&self, table: &Mutex<Table>) {
        let mut by_home = BTreeMap::<NodeId, Vec<(RunId, u64)>>::new();
        for Listed { run, entry, .. } in self.all_entries().await {
            by_home.entry(run.home).or_default().push((run, entry));
        }
        let sweep_home = async |(home, entries): (NodeId, Vec<(RunId, u64)>)| {
            for page in entries.chunks(PAGE) {
                let stale = match self.ask(home, Question::Stale(page.to_vec())).await {
                    Ok(answer) => answer.absent,
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        page.iter().map(|(_, entry)| *entry).collect()
                    }
                    Err(_) => return,
                };
                stale.into_iter().for_each(|entry| table.lock().remove(entry));
                yield_now().await;
            }
        };
        join_all(by_home.into_iter().map(sweep_home)).await;
        self.clear_left(table).await;
    }

    /// Clears the slots of the entries that have left. That is done late, so it costs no run a sync.
    async fn clear_left(&self, table: &Mutex<Table>) {
        let mut left = std::mem::take(&mut table.lock().left);
        let Some(journal) = self.journal.as_ref().filter(|_| !left.is_empty()) else { return };
        let clear =
            |page: &[Slot]| (QUEUE_TABLE, page.iter().cloned().map(Change::Clear).collect());
        if journal.forget(left.chunks(PAGE).map(clear).collect()).await.is_err() {
            table.lock().left.append(&mut left);
        }
    }
}
