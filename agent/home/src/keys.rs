//! Idempotency keys, and handing them and the queues on to a workflow's next coordinator.

use std::io;
use std::sync::Arc;

use levada_proto::RunId;
use serde::{Deserialize, Serialize};
use tokio::task::coop::consume_budget;
use tokio::task::yield_now;

use crate::history::{History, read_page};
use crate::home::Home;
use crate::host::Host;
use crate::key::Key;
use crate::pacing::PAGE;
use crate::payload;
use crate::queues::Listed;
use crate::record::Head;
use crate::refusal::Refusal;
use crate::run::{Run, State};

/// What a workflow's coordinator hands on to the next.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    /// The heads of the runs that have keys.
    heads: Vec<(RunId, Head)>,
    entries: Vec<Listed>,
}

impl<H: Host> Home<H> {
    /// Returns the run that began with this key. That run may have another home.
    pub fn with_key(&self, workflow: &Arc<str>, key: &Arc<str>) -> Option<RunId> {
        self.history.lock().with_key(workflow, key).map(|run| run.id)
    }

    /// Returns when a schedule last fired, also by the keys that were handed on. Its keys must
    /// begin with `prefix`, and sort by time.
    pub fn last_scheduled(&self, workflow: &str, prefix: &str) -> Option<u64> {
        self.history.lock().last_scheduled(workflow, prefix)
    }

    pub(crate) fn first_with(
        &self,
        history: &History,
        workflow: &Arc<str>,
        key: &Key,
    ) -> Option<Result<Run, Refusal>> {
        history.with_key(workflow, &key.text).map(|first| match first {
            _ if !first.head.key.as_ref().is_some_and(|first| key.has_input(&first.digest)) => {
                Err(Refusal::KeyReused)
            }
            _ if first.id.home != self.options.node => Err(Refusal::KeyElsewhere(first.id)),
            _ if first.head.is_key_only => Err(Refusal::KeyOnly(first.id, first.status())),
            _ => Ok(first.clone()),
        })
    }

    /// Returns a workflow's keys and queues, for its next coordinator. Call it once this node takes
    /// no more keys of the workflow.
    pub async fn hand_over(&self, workflow: &str) -> Handover {
        let workflow = workflow.into();
        let runs = self
            .scan(|history, from, found| {
                read_page(history.with_keys(&workflow, from), |_| true, found, usize::MAX)
            })
            .await;
        let mut heads = Vec::with_capacity(runs.len());
        for run in runs {
            consume_budget().await;
            // A refused redrive leaves the run as it was.
            if run.wait_until_durable().await.is_ok() || run.head.redrives > 0 {
                heads.push((run.id, run.head));
            }
        }
        Handover { heads, entries: self.entries_of(&workflow).await }
    }

    /// Stores what another node has handed on. Returns once it is on disk.
    pub async fn take_handover(&self, Handover { heads, entries }: Handover) -> io::Result<()> {
        self.take_entries(entries).await?;
        let mut heads = heads.into_iter();
        while heads.len() > 0 {
            let page = heads.by_ref().take(PAGE).filter(|(id, _)| id.home != self.options.node);
            let page: Vec<_> = page.collect();
            let commits = page.iter().filter_map(|(id, head)| {
                Some(self.journal.as_ref()?.commit(*id, vec![payload::put_head(head)]))
            });
            futures_util::future::try_join_all(commits.collect::<Vec<_>>()).await?;
            for (id, head) in page {
                self.history.lock().add_ended(Run { id, head, state: State::OnDisk }, 0);
            }
            yield_now().await;
        }
        Ok(())
    }
}
