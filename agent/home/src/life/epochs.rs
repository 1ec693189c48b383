//! The one recovery: when an epoch breaks, the run starts over, and keeps only the values on record.
//! To repeat just the lost step would be wrong, as it may not return what its earlier readers saw.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use levada_engine::{Event, Notice, Outcome, Start};
use levada_journal::Slot;
use levada_proto::peer::Receipt;
use levada_proto::{Durability, Failure, Value};
use tokio::sync::{SetOnce, mpsc};
use tokio::time::{sleep, timeout};

use super::{Life, retry_delays};
use crate::{Host, payload};

/// Links that break together are not all noticed at once, but a flapping one must not make a run spin.
const PAUSE_STEP: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The journal's reads and writes for one epoch.
type Errands<'a> = FuturesUnordered<BoxFuture<'a, Result<(), Box<Failure>>>>;

impl<H: Host> Life<H> {
    pub(super) async fn drive(&self, version: &H::Version, input: Value, has_run: bool) -> Outcome {
        let (host, by_step) = (&self.home.host, self.head.durability == Durability::Step);
        let round = if by_step { 0 } else { self.head.round };
        let mut avoid = Vec::new();
        let mut breaks = 0;
        loop {
            let over = SetOnce::new();
            let mut errands = Errands::new();
            let epoch = async {
                if breaks > 0 {
                    sleep((PAUSE_STEP * (breaks - 1)).min(LONGEST_PAUSE)).await;
                }
                let replays = by_step && (has_run || breaks > 0);
                let start = Start {
                    run: self.id,
                    input: input.clone(),
                    avoid: avoid.clone(),
                    round,
                    replays,
                };
                let (notices, mut heard) = mpsc::unbounded_channel();
                host.start(version, start, notices);
                self.live.has_started.store(true, Ordering::Relaxed);
                loop {
                    let notice = tokio::select! {
                        biased;
                        Some(done) = errands.next() => { done?; continue }
                        Some(notice) = heard.recv() => notice,
                        // The agent is stopping, and its next start will go on with the run.
                        else => std::future::pending().await,
                    };
                    match notice {
                        Notice::Ended(outcome) => return Ok(Ok(outcome)),
                        Notice::Broken(culprit) => return Ok(Err(culprit)),
                        Notice::Record { receipt, step, value } => {
                            errands.push(Box::pin(self.record(receipt, step, value, &over)))
                        }
                        Notice::Recall { receipt, step } => {
                            errands.push(Box::pin(self.recall(version, receipt, step)))
                        }
                    }
                }
            };
            let ending = self.unless_stopped(epoch).await;
            if ending.is_err() {
                host.tell(Event::Stop(self.id));
            }
            // The next epoch must see every record that this one's readers may have seen.
            _ = over.set(());
            while errands.next().await.is_some() {}
            match ending? {
                Ok(outcome) => return outcome,
                Err(culprit) => avoid.extend(culprit),
            }
            breaks += 1;
        }
    }

    /// Waits for room on the disk, for as long as the epoch lasts.
    async fn record(
        &self,
        receipt: Receipt,
        step: String,
        value: Value,
        over: &SetOnce<()>,
    ) -> Result<(), Box<Failure>> {
        if self.journal().is_some() {
            self.check_size(&format!("the value of `{step}`"), &value)?;
        }
        for delay in retry_delays() {
            if let Some(journal) = self.journal() {
                let put = payload::put_value(Slot::Step(step.as_str().into()), value.clone()).await;
                if journal.commit(self.id, vec![put]).await.is_err() {
                    match timeout(delay, over.wait()).await {
                        Ok(()) => break,
                        Err(_) => continue,
                    }
                }
            }
            self.home.host.tell(Event::Recorded(receipt));
            break;
        }
        Ok(())
    }

    async fn recall(
        &self,
        version: &H::Version,
        receipt: Receipt,
        step: String,
    ) -> Result<(), Box<Failure>> {
        let value = self.read(version, Slot::Step(step.into())).await?;
        self.home.host.tell(Event::Recalled(receipt, value));
        Ok(())
    }
}
