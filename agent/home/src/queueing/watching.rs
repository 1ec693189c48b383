//! A home's side of the queues: one task for each workflow, which asks whose turn it is.

use std::collections::btree_map::Entry;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::yield_now;
use tokio::time::{Instant, sleep, timeout_at};

use crate::home::Home;
use crate::host::Host;
use crate::pacing::PAGE;
use crate::queue_state::{Member, Members};
use crate::queues::{Answer, Question, Update};
use crate::record::Head;
use crate::run::Run;
use crate::shared::RETRY_DELAY;
use crate::shared::database::Database;

/// The pause between two looks at all queues, which finds the ends of runs at other homes. It grows
/// by as much for each `PAGE` of queues. An end at this home is acted on at once.
const WATCH_PAUSE: Duration = Duration::from_millis(100);
/// The same while no run here waits or can be replaced.
const IDLE_PAUSE: Duration = Duration::from_secs(1);

impl<H: Host> Home<H> {
    /// Begins to watch a run's queue, if it has one. `may_be_refused` is false in a recovery.
    pub(crate) fn join_queue(
        self: &Arc<Self>,
        run: &Run,
        may_be_refused: bool,
    ) -> Option<Arc<Member>> {
        run.head.entry.as_ref()?;
        let mut all = self.queues.lock();
        let members = match all.entry(run.head.workflow.clone()) {
            Entry::Occupied(members) => members.into_mut(),
            Entry::Vacant(none) => {
                self.host.spawn(self.clone().watch_queues(run.head.workflow.clone()));
                none.insert(Members::default())
            }
        };
        Some(members.add(run.clone(), may_be_refused))
    }

    /// Notes that a run is on record, and asks about its queue at once.
    pub(crate) fn note_accepted(&self, head: &Head) {
        if let Some(entry) = &head.entry {
            self.with_members(&head.workflow, |members| members.note_accepted(entry.id));
        }
    }

    /// Stops watching for a run. Its entry stays in the queue if the run goes on elsewhere.
    pub(crate) fn leave_queue(&self, head: &Head, has_ended: bool) {
        if let Some(entry) = &head.entry {
            self.with_members(&head.workflow, |members| members.remove(entry.id, has_ended));
        }
    }

    fn with_members<T>(&self, workflow: &str, act: impl FnOnce(&mut Members) -> T) -> T {
        act(self.queues.lock().get_mut(workflow).expect("they are kept while any run is a member"))
    }

    /// Sends one update at a time, so that entries join in the order in which they were accepted.
    async fn watch_queues(self: Arc<Self>, workflow: Arc<str>) {
        let wake = self.with_members(&workflow, |members| members.wake.clone());
        let mut last_look = Instant::now();
        loop {
            let has_database = self.shared().is_some();
            let coordinator = self.host.coordinator(&workflow);
            let (update, next_look) = {
                let mut all = self.queues.lock();
                let members = all.get_mut(&workflow).expect("only this task removes them");
                if members.is_finished() {
                    all.remove(&workflow);
                    return;
                }
                let pause = match members.watched_queues() {
                    0 => IDLE_PAUSE,
                    queues => WATCH_PAUSE * (1 + queues / PAGE) as u32,
                };
                if last_look.elapsed() >= pause {
                    last_look = Instant::now();
                    members.look_at_all();
                }
                coordinator.inspect(|coordinator| members.follow(*coordinator));
                (members.take_update(&workflow, has_database), last_look + pause)
            };
            let Some(update) = update else {
                _ = timeout_at(next_look, wake.notified()).await;
                continue;
            };
            // This is read first, since an answer from before the last journal moved in is no good.
            let may_start = self.host.may_start_queued() && !self.host.awaits_journals();
            match self.send_update(&update).await {
                Ok(answer) => {
                    self.with_members(&workflow, |it| it.hear(&update, answer, may_start));
                    yield_now().await;
                }
                // Entries that were leaving are left to the coordinator's sweep.
                Err(error) => {
                    tracing::debug!("cannot ask about the queues of {workflow}: {error}");
                    sleep(RETRY_DELAY).await;
                }
            }
        }
    }

    async fn send_update(&self, update: &Update) -> io::Result<Answer> {
        if let Some(database) = self.database() {
            return Ok(Answer {
                absent: Vec::new(),
                turns: database.turns(&update.watched).await?,
            });
        }
        let (node, _) = self.host.coordinator(&update.workflow).ok_or(io::ErrorKind::NotFound)?;
        self.ask(node, Question::Update(update.clone())).await
    }
}
