//! Runs a run's epochs, each of which is one attempt at the whole run. Most runs need only one.
//!
//! When an epoch breaks, the run starts over, and keeps only the values on record. To repeat just
//! the lost step would be wrong, as it may not return what its earlier readers saw.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use levada_engine::{Event, Notice, Outcome, Start};
use levada_proto::{Failure, NodeId, Value};
use tokio::sync::{SetOnce, mpsc};
use tokio::time::{Instant, sleep_until};

use super::step_request::{Done, StepRequest};
use super::task::RunTask;
use crate::host::Host;

/// How much the pause before a recovery grows with each broken epoch. Links that break together are
/// not all noticed at once, but a flapping one must not make a run spin.
const PAUSE_STEP: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The step requests under way, each of which yields its answer for the engine.
type StepRequests<'a> = FuturesUnordered<BoxFuture<'a, Done<Event>>>;

enum Ending {
    Ended(Outcome),
    /// Another epoch must follow, without this node if one is named.
    Broken(Option<NodeId>),
}

/// One epoch, as its home sees it.
struct Epoch<'a, H: Host> {
    task: &'a RunTask<H>,
    version: &'a H::Version,
    /// The number of epochs that have broken before this one, since the run was last loaded.
    breaks: u32,
    over: &'a SetOnce<()>,
    step_requests: StepRequests<'a>,
    /// The engine's notices. Set from when the engine has the epoch, until its last notice.
    notices: Option<mpsc::UnboundedReceiver<Notice>>,
    /// The flag that withdraws each wait that is under way, by the engine's number for it.
    waits: BTreeMap<u64, Arc<SetOnce<()>>>,
}

impl<H: Host> RunTask<H> {
    /// Runs epochs until one ends the run. `replays` says whether the first has records to use, or
    /// is None if a recovery must check the records first.
    pub(super) async fn run_epochs(
        &self,
        version: &H::Version,
        input: Value,
        mut replays: Option<bool>,
    ) -> Outcome {
        let (mut avoid, mut unwind) = (Vec::new(), None);
        for breaks in 0.. {
            let over = SetOnce::new();
            let (step_requests, waits) = Default::default();
            let mut epoch = Epoch {
                task: self,
                version,
                breaks,
                over: &over,
                step_requests,
                notices: None,
                waits,
            };
            let work = async {
                let replays = match replays.take() {
                    // A run that was cancelled just after a restart may still have calls on lease.
                    Some(replays)
                        if self.head.redrives > 0 && Instant::now() < self.home.recovers_from =>
                    {
                        sleep_until(self.home.recovers_from).await;
                        replays
                    }
                    Some(replays) => replays,
                    None => {
                        let pause = (PAUSE_STEP * breaks.saturating_sub(1)).min(LONGEST_PAUSE);
                        sleep_until(self.home.recovers_from.max(Instant::now() + pause)).await;
                        Box::pin(self.recover(version, &input)).await?
                    }
                };
                if self.head.has_handlers && unwind.is_none() {
                    unwind = self.stopped().now_or_never();
                }
                let start = Start {
                    run: self.id,
                    input: input.clone(),
                    avoid: avoid.clone(),
                    redrives: self.head.redrives,
                    id_redrives: self.head.id_redrives(),
                    durability: self.head.durability,
                    term: self.term(),
                    max_value_bytes: self.home.options.max_value_bytes,
                    replays,
                    scheduled_at: self.head.scheduled_at,
                    span: self.head.span(self.id),
                    unwind: unwind.clone(),
                };
                epoch.run(start, &mut unwind).await
            };
            let ending = self.unless_stopped(work).await;
            if epoch.notices.is_some() || !epoch.step_requests.is_empty() {
                Box::pin(epoch.close()).await;
            }
            match ending? {
                Ending::Ended(outcome) => return outcome,
                Ending::Broken(culprit) => avoid.extend(culprit),
            }
        }
        unreachable!("the epochs never run out")
    }
}

impl<'a, H: Host> Epoch<'a, H> {
    /// Gives the epoch to the engine, and answers its notices until the epoch ends or breaks.
    /// `unwind` is the failure, if any, for which the workflow's handlers must run.
    async fn run(&mut self, start: Start, unwind: &mut Option<Box<Failure>>) -> Done<Ending> {
        let (task, host) = (self.task, &self.task.home.host);
        let (sender, notices) = mpsc::unbounded_channel();
        self.notices = Some(notices);
        host.start(self.version, start, sender);
        if task.backlog.is_collecting() {
            host.tell(Event::Collect(task.id));
        }
        task.live.has_started.store(true, Ordering::Relaxed);
        let mut stopped = pin!(task.stopped());
        loop {
            let notice = tokio::select! {
                biased;
                failure = &mut stopped, if task.head.has_handlers && unwind.is_none() => {
                    host.tell(Event::Unwind(task.id, unwind.insert(failure).clone()));
                    continue;
                }
                Some(answer) = self.step_requests.next() => {
                    let answer = answer?;
                    if let Event::Awaited(request, _) | Event::AwaitedBefore(request, _) = &answer {
                        self.waits.remove(&request.call);
                    }
                    host.tell(answer);
                    continue;
                }
                notice = next_notice(&mut self.notices) => notice,
            };
            match notice {
                Notice::Ended(outcome) => return Ok(Ending::Ended(outcome)),
                Notice::Broken(culprit) => return Ok(Ending::Broken(culprit)),
                Notice::Unwind(failure) => {
                    unwind.get_or_insert(failure);
                    return Ok(Ending::Broken(None));
                }
                notice => self.handle_notice(notice),
            }
        }
    }

    /// Stops the epoch if it is still live, and takes its last records. The next epoch must see
    /// every record that this one's readers may have seen.
    async fn close(&mut self) {
        if self.notices.is_some() {
            self.task.home.host.tell(Event::Stop(self.task.id));
        }
        _ = self.over.set(());
        while self.notices.is_some() {
            tokio::select! {
                biased;
                Some(_) = self.step_requests.next() => {}
                notice = next_notice(&mut self.notices) => {
                    if matches!(notice, Notice::Finished { .. } | Notice::Record { .. }) {
                        self.handle_notice(notice);
                    }
                }
            }
        }
        while self.step_requests.next().await.is_some() {}
    }

    /// Begins what a notice asks for: writing or reading a step's record, or a wait.
    fn handle_notice(&mut self, notice: Notice) {
        let Self { task, version, breaks, over, .. } = *self;
        let step_request =
            |step| StepRequest { task, version, step, breaks, over, withdrawn: Arc::default() };
        match notice {
            Notice::Finished { step, value } => task.record_behind(step, value),
            Notice::Record { request, step, value } => {
                let step_request = step_request(step);
                self.step_requests.push(Box::pin(async move {
                    if let Err(refusal) = task.check_size("its value", &value) {
                        return Ok(Event::Recorded(request, Some(refusal)));
                    }
                    step_request.record_step(&value).await.map(|()| Event::Recorded(request, None))
                }));
            }
            Notice::Recall { request, step } => {
                let step_request = step_request(step);
                self.step_requests.push(Box::pin(async move {
                    Ok(Event::Recalled(request, step_request.recall_step().await?))
                }));
            }
            Notice::Await { request, step, wait, place, is_withdrawn, .. } => {
                let step_request = step_request(step);
                _ = is_withdrawn.then(|| step_request.withdrawn.set(()));
                self.waits.insert(request.call, step_request.withdrawn.clone());
                self.step_requests.push(Box::pin(async move {
                    Ok(match step_request.earlier_value(&wait).await? {
                        Some(value) => Event::AwaitedBefore(request, value),
                        None => Event::Awaited(request, step_request.wait(wait, place).await?),
                    })
                }));
            }
            Notice::Withdraw(request) => {
                _ = self.waits.get(&request.call).map(|withdrawn| withdrawn.set(()))
            }
            Notice::Ended(_) | Notice::Broken(_) | Notice::Unwind(_) | Notice::Stopped => {}
        }
    }
}

/// Receives the next notice, and sets `notices` to None after the epoch's last. Cancel-safe.
async fn next_notice(notices: &mut Option<mpsc::UnboundedReceiver<Notice>>) -> Notice {
    let Some(notice) = notices.as_mut().expect("the epoch is live").recv().await else {
        // The agent is stopping, and its next start will go on with the run.
        return std::future::pending().await;
    };
    notices.take_if(|_| notice.is_last());
    notice
}
