//! Starting a failed or cancelled run again.

use std::sync::Arc;
use std::time::Duration;

use levada_journal::{Change, Slot};
use levada_proto::{Durability, Failure, RunId};
use tokio::time::timeout;

use crate::home::Home;
use crate::host::{Host, Target};
use crate::lifecycle::{Beginning, Prepared, RunTask};
use crate::mailbox::Mailbox;
use crate::payload;
use crate::record::{Head, Status};
use crate::refusal::Refusal;
use crate::replay::{Rewrite, StepCounts, Subject};
use crate::request::Redrive;
use crate::run::Run;

/// How long a redrive waits for its versions to load, since their code may have to be fetched
/// first.
const LOAD_PATIENCE: Duration = Duration::from_secs(30);

/// What a redrive would do.
pub struct Preview {
    pub version: Arc<str>,
    pub counts: StepCounts,
}

impl<H: Host> Home<H> {
    /// Starts a failed or cancelled run again. This may not be acknowledged before
    /// [`Run::wait_until_durable`].
    pub async fn redrive(self: &Arc<Self>, id: RunId, how: &Redrive) -> Result<Run, Refusal> {
        self.check_parent(id)?;
        self.drive_again(id, how).await
    }

    /// Returns what a redrive would do, and leaves the run as it is.
    pub async fn preview_redrive(&self, id: RunId, how: &Redrive) -> Result<Preview, Refusal> {
        self.check_parent(id)?;
        let (head, _, counts) = self.prepare_redrive(id, how).await?;
        Ok(Preview { version: head.version, counts })
    }

    /// Redrives a run without checking whether its parent is under way.
    pub(crate) async fn drive_again(
        self: &Arc<Self>,
        id: RunId,
        how: &Redrive,
    ) -> Result<Run, Refusal> {
        let (head, mut prepared, _) = self.prepare_redrive(id, how).await?;
        let head = Head { driven_at: self.host.clock(), ..head };
        prepared.changes.extend([payload::put_head(&head), Change::Clear(Slot::End)]);
        let mut history = self.history.lock();
        // Another redrive may have come first.
        let now = &history.get(id).ok_or(Refusal::Unknown)?.head;
        if now.ended.is_none() || now.redrives != prepared.before.redrives {
            return Err(Refusal::NotFailed);
        }
        self.check_room(&history, &head.workflow, head.durability)?;
        let run = history.begin(id, head);
        drop(history);
        RunTask::begin(self, run.clone(), Beginning::Redriven(Box::new(prepared)));
        Ok(run)
    }

    fn check_parent(&self, id: RunId) -> Result<(), Refusal> {
        let parent = self.find(id).and_then(|run| Some(run.head.parent?.run));
        let parent = parent.filter(|parent| self.is_under_way(*parent));
        parent.map_or(Ok(()), |parent| Err(Refusal::ParentUnderWay(parent)))
    }

    async fn prepare_redrive(
        &self,
        id: RunId,
        how: &Redrive,
    ) -> Result<(Head, Prepared<H>, StepCounts), Refusal> {
        let before = self.find(id).ok_or(Refusal::Unknown)?.head;
        if before.ended.is_none_or(|ended| ended.status == Status::Succeeded) {
            return Err(Refusal::NotFailed);
        }
        let journal = self.journal_for(before.durability).ok_or(Refusal::NotDurable)?;
        let (own, latest) = self.load_versions(&before, how).await?;
        let version = latest.as_ref().map_or(&own, |latest| &latest.version);
        let graph = &H::workflow(version).graph;
        let ops = |step: &String| graph.ops_of_step(step).ok_or(Refusal::UnknownStep(step.clone()));
        let from = how.from.as_ref().map(ops).transpose()?;

        let unreadable = |failure: Box<Failure>| match self.find(id) {
            None => Refusal::Unknown,
            Some(now) if now.head.redrives != before.redrives => Refusal::NotFailed,
            Some(_) => Refusal::Unreadable(failure.message),
        };
        self.open_bundles(id).await.map_err(|error| Refusal::Disk(error.to_string()))?;
        let input = self.read_input(id, version).await.map_err(unreadable)?;
        let subject = |version| Subject { home: self, id, head: &before, version, input: &input };
        let replay =
            Box::pin(subject(&own).redrive(&subject(version), from)).await.map_err(unreadable)?;
        let mut mailbox = Mailbox::default();
        let loaded = mailbox.load(Some(journal), id).await;
        loaded.map_err(|error| Refusal::Unreadable(error.to_string()))?;
        let Rewrite { mut changes, records, wait_moves, drops_a_wait, counts } =
            replay.into_rewrite(&H::workflow(&own).graph).await;
        let frees_all = before.durability == Durability::Run || drops_a_wait;
        changes.extend(mailbox.changes_for_redrive(&wait_moves, frees_all));

        let redrives = before.redrives + 1;
        let mut head = Head {
            redrives,
            id_redrives: Some(redrives),
            ran_before: before.duration().unwrap_or_default().as_micros() as u64,
            takes_latest: how.takes_latest,
            ended: None,
            ..before.clone()
        };
        let version = latest.map_or(own, |latest| {
            (head.version, head.timeout) = (latest.version_id, latest.timeout);
            head.has_handlers = latest.has_handlers;
            // A run that is on disk stays durable, even if the new version is not.
            head.durability = match latest.durability {
                Durability::None => Durability::Run,
                durable => durable,
            };
            latest.version
        });
        Ok((head, Prepared { before, version, input, records, changes }, counts))
    }

    /// Loads the run's own version, and the active one if that is wanted and differs.
    async fn load_versions(
        &self,
        head: &Head,
        how: &Redrive,
    ) -> Result<(H::Version, Option<Target<H::Version>>), Refusal> {
        let load = async {
            let own = self.host.load(&head.version).await;
            let own = own.map_err(|why| format!("its version cannot be loaded: {why}"))?;
            let latest = match how.takes_latest {
                true => Some(self.host.active(&head.workflow).await?),
                false => None,
            };
            Ok((own, latest.filter(|latest| latest.version_id != head.version)))
        };
        timeout(LOAD_PATIENCE, load)
            .await
            .map_err(|_| Refusal::Loading)?
            .map_err(Refusal::NoVersion)
    }
}
