//! The one recovery: when an epoch breaks, the run starts over, and keeps only the values on record.
//! To repeat just the lost step would be wrong, as it may not return what its earlier readers saw.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use levada_engine::{Event, Notice, Outcome, Start};
use levada_proto::{Failure, NodeId, Value};
use tokio::sync::{SetOnce, mpsc};
use tokio::time::sleep;

use super::Life;
use super::errand::{Done, Errand};
use crate::Host;

/// Links that break together are not all noticed at once, but a flapping one must not make a run spin.
const PAUSE_STEP: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Each gives its answer for the engine.
type Errands<'a> = FuturesUnordered<BoxFuture<'a, Done<Event>>>;

enum Ending {
    Ended(Outcome),
    Broken(Option<NodeId>),
}

impl<H: Host> Life<H> {
    pub(super) async fn drive(&self, version: &H::Version, input: Value, has_run: bool) -> Outcome {
        let (mut avoid, mut unwind) = (Vec::new(), None);
        let mut breaks = 0;
        loop {
            let over = SetOnce::new();
            let mut errands = Errands::new();
            let epoch = async {
                if breaks > 0 {
                    sleep((PAUSE_STEP * (breaks - 1)).min(LONGEST_PAUSE)).await;
                    self.live.mailbox.lock().await.begin_epoch();
                }
                if self.head.has_finally && unwind.is_none() {
                    unwind = self.stopped().now_or_never();
                }
                let start = Start {
                    run: self.id,
                    input: input.clone(),
                    avoid: avoid.clone(),
                    round: self.head.round,
                    replays: self.is_by_step() && (has_run || breaks > 0),
                    scheduled_at: self.head.scheduled_at,
                    span: self.head.span(self.id),
                    unwind: unwind.clone(),
                };
                self.epoch(version, start, &mut unwind, &mut errands, &over).await
            };
            let ending = self.unless_stopped(epoch).await;
            if ending.is_err() {
                self.home.host.tell(Event::Stop(self.id));
            }
            // The next epoch must see every record that this one's readers may have seen.
            _ = over.set(());
            while errands.next().await.is_some() {}
            match ending? {
                Ending::Ended(outcome) => return outcome,
                Ending::Broken(culprit) => avoid.extend(culprit),
            }
            breaks += 1;
        }
    }

    async fn epoch<'a>(
        &'a self,
        version: &'a H::Version,
        start: Start,
        unwind: &mut Option<Box<Failure>>,
        errands: &mut Errands<'a>,
        over: &'a SetOnce<()>,
    ) -> Done<Ending> {
        let (host, (notices, mut heard)) = (&self.home.host, mpsc::unbounded_channel());
        host.start(version, start, notices);
        self.live.has_started.store(true, Ordering::Relaxed);
        let (mut stopped, mut waits) = (pin!(self.stopped()), BTreeMap::new());
        let errand = |step| Errand { life: self, version, step, over, withdrawn: Arc::default() };
        loop {
            let notice = tokio::select! {
                biased;
                failure = &mut stopped, if self.head.has_finally && unwind.is_none() => {
                    host.tell(Event::Unwind(self.id, unwind.insert(failure).clone()));
                    continue;
                }
                Some(answer) = errands.next() => {
                    let answer = answer?;
                    if let Event::Awaited(receipt, _) = &answer {
                        waits.remove(&receipt.call);
                    }
                    host.tell(answer);
                    continue;
                }
                Some(notice) = heard.recv() => notice,
                // The agent is stopping, and its next start will go on with the run.
                else => std::future::pending().await,
            };
            match notice {
                Notice::Ended(outcome) => return Ok(Ending::Ended(outcome)),
                Notice::Broken(culprit) => return Ok(Ending::Broken(culprit)),
                Notice::Record { receipt, step, value } => {
                    let errand = errand(step);
                    errands.push(Box::pin(async move {
                        if let Err(refusal) = self.check_size("its value", &value) {
                            return Ok(Event::Recorded(receipt, Some(refusal)));
                        }
                        errand.record(&errand.step, &value, Vec::new).await?;
                        Ok(Event::Recorded(receipt, None))
                    }));
                }
                Notice::Recall { receipt, step } => {
                    let errand = errand(step);
                    errands.push(Box::pin(async move {
                        Ok(Event::Recalled(receipt, errand.recall(&errand.step).await?))
                    }));
                }
                Notice::Await { receipt, step, wait, is_withdrawn, .. } => {
                    let errand = errand(step);
                    _ = is_withdrawn.then(|| errand.withdrawn.set(()));
                    waits.insert(receipt.call, errand.withdrawn.clone());
                    errands.push(Box::pin(async move {
                        Ok(Event::Awaited(receipt, errand.wait(wait).await?))
                    }));
                }
                Notice::Withdraw(receipt) => {
                    _ = waits.get(&receipt.call).map(|withdrawn| withdrawn.set(()))
                }
            }
        }
    }
}
