//! Between two epochs: leaves on record only what the next one may use.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::Ordering;

use futures_util::future::join_all;
use levada_proto::{Durability, Failure, FailureKind, RunId, Value};
use tokio::time::sleep;

use super::step_request::Done;
use super::task::{RunTask, cancelled};
use crate::filter::Filter;
use crate::host::Host;
use crate::mailbox::Mailbox;
use crate::pacing::retry_delays;
use crate::reading::unread;
use crate::replay::{Replay, Rewrite, Subject};
use crate::run::Run;
use crate::shared::database::Database;
use crate::slots::patiently;

/// How many children are fetched from the database in one request.
const CHILDREN_AT_ONCE: usize = 2000;

impl<H: Host> RunTask<H> {
    /// Deletes the records that the next epoch may not use, waiting for room on the disk if needed.
    /// Returns true if any record is left.
    pub(super) async fn recover(&self, version: &H::Version, input: &Value) -> Done<bool> {
        if !self.is_durable() {
            self.live.mailbox.lock().await.begin_epoch();
            self.stop_children().await;
            self.stop_loose_children().await;
            return Ok(false);
        }
        until_it_works(|| self.write_input()).await;
        self.flush_calls().await;
        let slots = &self.slots();
        until_it_works(|| self.home.open_bundles(slots, self.live.hold.as_ref())).await;
        let subject =
            Subject { home: &self.home, id: self.id, slots, head: &self.head, version, input };
        let mut replay = subject.recover().await?;
        let disowned = self.disown_children(&mut replay).await?;
        join_all(disowned.iter().map(|child| self.stop_child(child))).await;
        if self.live.departure.initialized() {
            // Those children may have left unstopped, so the next home must disown them.
            return Err(cancelled());
        }

        let Rewrite { mut changes, records, wait_moves, .. } =
            replay.into_rewrite(&H::workflow(version).graph).await;
        let mut mailbox = self.live.mailbox.lock().await;
        let unreadable =
            |why| Failure::new(FailureKind::Crashed, format!("its signals cannot be read: {why}"));
        mailbox.load(Some(self.slots())).await.map_err(unreadable)?;
        changes.extend(mailbox.changes_for_recovery(&wait_moves));
        // Any commit that succeeds voids those that failed, whose calls are about to be made again.
        if self.is_in_doubt.swap(false, Ordering::Relaxed) || !changes.is_empty() {
            until_it_works(|| self.commit(&changes)).await;
            *mailbox = Mailbox::default();
        }
        Ok(self.count_records(records))
    }

    /// Returns the children that the next epoch may not use, and gives their steps new names for
    /// their children. A child run is like a record: it is of no use if a step before its own is
    /// done again.
    async fn disown_children(&self, replay: &mut Replay) -> Done<Vec<Run>> {
        if self.head.durability != Durability::Run {
            return Ok(Vec::new());
        }
        let (mut disowned, mut last_numbers) = (Vec::new(), BTreeMap::<String, u32>::new());
        for child in self.all_children().await? {
            tokio::task::coop::consume_budget().await;
            let name = child.head.parent.as_ref().map_or("", |parent| &parent.key.text);
            let step = replay.step_of_child(name);
            if !replay.has_reached(step) {
                let number = name.split_once('+').and_then(|(_, number)| number.parse().ok());
                let last = last_numbers.entry(step.to_owned()).or_default();
                *last = number.unwrap_or(0).max(*last);
                disowned.push(child);
            }
        }
        for (step, last) in last_numbers {
            replay.name_child(&step, &self.child_name(&step, last + 1));
        }
        Ok(disowned)
    }

    /// Lists the run's children in memory, and those that only the database has.
    async fn all_children(&self) -> Done<Vec<Run>> {
        // Memory comes first, since a child leaves it only once the database has its end.
        let mut children = self.home.children(self.id, |_| true).await;
        let Some(database) = self.home.database() else { return Ok(children) };
        let known: BTreeSet<RunId> = children.iter().map(|child| child.id).collect();
        let mut filter = Filter { parent: Some(self.id), ..Filter::default() };
        loop {
            let page =
                patiently(Some(&self.live.departure), || database.list(&filter, CHILDREN_AT_ONCE));
            let page = page.await.map_err(|error| unread(&error))?;
            let last = page.get(CHILDREN_AT_ONCE - 1).map(|last| (last.head.created_at, last.id));
            children.extend(page.into_iter().filter(|it| !known.contains(&it.id)).map(Run::from));
            filter.before = last;
            if last.is_none() {
                return Ok(children);
            }
        }
    }
}

async fn until_it_works<F: Future<Output = io::Result<()>>>(write: impl Fn() -> F) {
    for delay in retry_delays() {
        if write().await.is_ok() {
            return;
        }
        sleep(delay).await;
    }
}
