//! Idempotency keys, and handing them on to a workflow's next coordinator.

use std::io;
use std::sync::Arc;

use levada_proto::RunId;

use crate::history::{History, Run, State};
use crate::{Head, Home, Host, Key, Refusal, payload};

impl<H: Host> Home<H> {
    /// The run that began with this key, which may have another home.
    pub fn with_key(&self, workflow: &Arc<str>, key: &Arc<str>) -> Option<RunId> {
        self.history.lock().with_key(workflow, key).map(|run| run.id)
    }

    /// Of the runs whose keys begin so, those that were handed on included.
    pub fn last_scheduled(&self, workflow: &str, prefix: &str) -> Option<u64> {
        let is_its = |head: &&Head| {
            *head.workflow == *workflow
                && head.key.as_ref().is_some_and(|key| key.text.starts_with(prefix))
        };
        let history = self.history.lock();
        history
            .with_keys()
            .map(|run| &run.head)
            .filter(is_its)
            .filter_map(|head| head.scheduled_at)
            .max()
    }

    /// The same as `with_key`, for a request that repeats the key. None if the key is new.
    pub fn repeat(&self, workflow: &Arc<str>, key: &Key) -> Option<Result<Run, Refusal>> {
        self.first_with(&self.history.lock(), workflow, key)
    }

    pub(crate) fn first_with(
        &self,
        history: &History,
        workflow: &Arc<str>,
        key: &Key,
    ) -> Option<Result<Run, Refusal>> {
        history.with_key(workflow, &key.text).map(|first| match first {
            _ if first.head.key.as_deref() != Some(key) => Err(Refusal::KeyReused(first.id)),
            _ if first.id.home != self.options.node => Err(Refusal::KeyElsewhere(first.id)),
            _ if first.head.is_key_only => Err(Refusal::KeyOnly(first.id, first.status())),
            _ => Ok(first.clone()),
        })
    }

    /// For when this node takes no more keys of the workflow.
    pub async fn hand_keys_on(&self, workflow: &str) -> Vec<(RunId, Head)> {
        let is_its = |run: &&Run| *run.head.workflow == *workflow;
        let runs: Vec<Run> = self.history.lock().with_keys().filter(is_its).cloned().collect();
        let mut heads = Vec::with_capacity(runs.len());
        for run in runs {
            // A refused redrive leaves the run as it was.
            if run.secure().await.is_ok() || run.head.round > 0 {
                heads.push((run.id, run.head));
            }
        }
        heads
    }

    /// Returns once they are on disk.
    pub async fn take_keys(&self, mut heads: Vec<(RunId, Head)>) -> io::Result<()> {
        heads.retain(|(id, _)| id.home != self.options.node);
        let commits = heads.iter().filter_map(|(id, head)| {
            Some(self.journal.as_ref()?.commit(*id, vec![payload::put_head(head)]))
        });
        futures_util::future::try_join_all(commits.collect::<Vec<_>>()).await?;
        let mut history = self.history.lock();
        heads
            .into_iter()
            .for_each(|(id, head)| history.shelve(Run { id, head, state: State::OnDisk }, 0));
        Ok(())
    }
}
