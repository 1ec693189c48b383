//! Starting a failed or cancelled run again.

use std::sync::Arc;
use std::time::Duration;

use levada_journal::{Change, Slot};
use levada_proto::{Durability, Failure, FailureKind, RunId};
use tokio::time::timeout;

use crate::admission::check_parent_stays;
use crate::home::Home;
use crate::host::{Host, Target};
use crate::input::queue_of;
use crate::lifecycle::{Beginning, Prepared, RunTask};
use crate::mailbox::Mailbox;
use crate::payload;
use crate::record::{Head, Status};
use crate::refusal::Refusal;
use crate::replay::{Rewrite, StepCounts, Subject};
use crate::request::Redrive;
use crate::run::Run;
use crate::shared::database::Condition;
use crate::shared::{Hold, Session};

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
        self.redrive_if(id, how, None).await
    }

    /// Does the same, unless `redrives` is given and the run has had another number of redrives.
    pub async fn redrive_if(
        self: &Arc<Self>,
        id: RunId,
        how: &Redrive,
        redrives: Option<u32>,
    ) -> Result<Run, Refusal> {
        self.check_parent(id).await?;
        self.drive_again(id, how, redrives).await
    }

    /// Returns what a redrive would do, and leaves the run as it is.
    pub async fn preview_redrive(&self, id: RunId, how: &Redrive) -> Result<Preview, Refusal> {
        self.check_parent(id).await?;
        let (head, _, counts) = self.prepare_redrive(id, how).await?;
        Ok(Preview { version: head.version, counts })
    }

    /// Redrives a run without checking whether its parent is under way.
    pub(crate) async fn drive_again(
        self: &Arc<Self>,
        id: RunId,
        how: &Redrive,
        expected_redrives: Option<u32>,
    ) -> Result<Run, Refusal> {
        let (head, mut prepared, _) = self.prepare_redrive(id, how).await?;
        let redrives = prepared.before.redrives;
        if expected_redrives.is_some_and(|expected| expected != redrives) {
            return Err(Refusal::NotFailed);
        }
        let queue = queue_of(H::workflow(&prepared.version), &prepared.input).await?;
        let mut history = self.history.lock();
        let entry = self.queue_entry(&history, head.parent.as_deref(), queue)?;
        let head = Head { driven_at: self.host.clock(), entry, ..head };
        prepared.changes.extend([payload::put_head(&head), Change::Clear(Slot::End)]);
        // Another redrive may have come first.
        match history.get(id).map(|now| &now.head) {
            Some(now) if now.ended.is_none() || now.redrives != redrives => {
                return Err(Refusal::NotFailed);
            }
            None if self.shared().is_none() => return Err(Refusal::Unknown),
            _ => {}
        }
        check_parent_stays(&history, head.parent.as_deref())?;
        let term = self.check_room(&history, &head.workflow, head.durability)?;
        let run =
            history.begin(id, head, term.map(|term| Hold::new(term, Condition::Ended(redrives))));
        drop(history);
        RunTask::begin(self, run.clone(), Beginning::Redriven(Box::new(prepared)));
        Ok(run)
    }

    async fn check_parent(&self, id: RunId) -> Result<(), Refusal> {
        let Some(parent) = self.locate(id).await?.and_then(|run| run.head.parent) else {
            return Ok(());
        };
        match self.locate(parent.run).await? {
            Some(parent) if parent.head.ended.is_none() => Err(Refusal::ParentUnderWay(parent.id)),
            _ => Ok(()),
        }
    }

    async fn prepare_redrive(
        &self,
        id: RunId,
        how: &Redrive,
    ) -> Result<(Head, Prepared<H>, StepCounts), Refusal> {
        let before = self.locate(id).await?.ok_or(Refusal::Unknown)?.head;
        if before.ended.is_none_or(|ended| ended.status == Status::Succeeded) {
            return Err(Refusal::NotFailed);
        } else if before.durability == Durability::None {
            return Err(Refusal::NotDurable);
        }
        let redrives = before.redrives;
        let check_unmoved = self.watch_for_move();
        let outcome = self.work_out_redrive(id, before, how).await;
        check_unmoved()?;
        let refusal = match outcome {
            Err(refusal @ (Refusal::Unreadable(_) | Refusal::Disk(_))) => refusal,
            outcome => return outcome,
        };
        // The records may have changed while they were read.
        Err(match self.locate(id).await? {
            None => Refusal::Unknown,
            Some(now) if now.head.redrives != redrives => Refusal::NotFailed,
            Some(_) => refusal,
        })
    }

    async fn work_out_redrive(
        &self,
        id: RunId,
        before: Head,
        how: &Redrive,
    ) -> Result<(Head, Prepared<H>, StepCounts), Refusal> {
        let (own, latest) = self.load_versions(&before, how).await?;
        let version = latest.as_ref().map_or(&own, |latest| &latest.version);
        let graph = &H::workflow(version).graph;
        let ops = |step: &String| graph.ops_of_step(step).ok_or(Refusal::UnknownStep(step.clone()));
        let from = how.from.as_ref().map(ops).transpose()?;

        let unreadable = |failure: Box<Failure>| match failure.kind {
            FailureKind::Cancelled => Refusal::Unavailable(failure.message),
            _ => Refusal::Unreadable(failure.message),
        };
        // Opening the bundles writes, which the journal must not once it is being moved.
        self.database_trouble().map_or(Ok(()), |why| Err(Refusal::Unavailable(why)))?;
        let term =
            self.shared().map(Session::open_term).transpose().map_err(Refusal::Unavailable)?;
        let hold = term.map(|term| Hold::new(term, Condition::Ended(before.redrives)));
        let slots = &self.slots(id, None);
        let opened = self.open_bundles(slots, hold.as_ref()).await;
        opened.map_err(|error| Refusal::of(&error, Refusal::Disk))?;
        let input = self.read_input(slots, version).await.map_err(unreadable)?;
        let subject =
            |version| Subject { home: self, id, slots, head: &before, version, input: &input };
        let replay =
            Box::pin(subject(&own).redrive(&subject(version), from)).await.map_err(unreadable)?;
        let mut mailbox = Mailbox::default();
        let loaded = mailbox.load(Some(self.slots(id, None))).await;
        loaded.map_err(|error| Refusal::of(&error, Refusal::Unreadable))?;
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
