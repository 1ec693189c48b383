//! Child runs. Each has its parent's home, and is found again by the step that started it.

use std::io::ErrorKind;
use std::sync::Arc;

use futures_util::future::join_all;
use levada_engine::Outcome;
use levada_proto::value::Json;
use levada_proto::{Durability, Failure, FailureKind, Value};
use levada_system::blocking_if_large;
use tokio::task::coop::consume_budget;
use tokio::time::sleep;

use super::step_request::{Done, StepRequest};
use super::task::{RunTask, cancelled};
use crate::end::End;
use crate::host::Host;
use crate::input::check_input;
use crate::key::Key;
use crate::pacing::retry_delays;
use crate::record::{Parent, Status};
use crate::refusal::Refusal;
use crate::request::{Redrive, Request};
use crate::run::Run;
use crate::shared::RETRY_DELAY;
use crate::shared::database::Lookup;

const MAX_DEPTH: u32 = 100;

fn failed(why: impl ToString) -> Box<Failure> {
    Failure::new(FailureKind::Failed, why.to_string())
}

impl<H: Host> RunTask<H> {
    /// Stops the run's live children, also those of epochs that took another path. No child
    /// outlives its parent. One that is moving now is cancelled by its next home.
    pub(super) async fn stop_children(&self) {
        let live = self.home.children(self.id, |child| child.head.ended.is_none()).await;
        if !live.is_empty() {
            Box::pin(join_all(live.iter().map(|child| self.stop_child(child)))).await;
        }
    }

    /// Waits until the children that have left this home have ended, and stops those that come
    /// back. Otherwise they would work beside the children that take their places.
    pub(super) async fn stop_loose_children(&self) {
        let loose = std::mem::take(&mut *self.loose_children.lock());
        for id in loose {
            loop {
                match self.home.look_up(Lookup::Id(id)).await {
                    Ok(Some(child)) if child.head.ended.is_none() => self.stop_child(&child).await,
                    Ok(_) => break,
                    Err(_) => {}
                }
                sleep(RETRY_DELAY).await;
            }
        }
    }

    /// Returns the name by which a step finds its child. `number` counts the children that
    /// recoveries have left behind.
    pub(super) fn child_name(&self, step: &str, number: u32) -> String {
        match (self.head.id_redrives(), number) {
            (redrives, 0) => format!("{step}~{redrives}"),
            (redrives, number) => format!("{step}~{redrives}+{number}"),
        }
    }

    pub(super) async fn stop_child(&self, child: &Run) {
        child.cancel(false);
        tokio::select! {
            biased;
            _ = child.wait() => {}
            () = self.live.forced.wait() => {
                child.cancel(true);
            }
        }
        if child.wait().await.is_ok() {
            self.loose_children.lock().remove(&child.id);
        }
    }
}

impl<H: Host> StepRequest<'_, H> {
    pub async fn child(&self, workflow: &str, input: Value) -> Done<Outcome> {
        let check = |output| self.task.check_size("its value", &output).map(|()| output);
        let outcome = self.run_child(workflow, input).await.and_then(check);
        // Record the output here, since history may forget the child before this run ends.
        match (&outcome, self.task.head.durability) {
            (Ok(output), Durability::Step) => self.record(&self.step, output, Vec::new()).await?,
            (Ok(output), Durability::Run) => {
                self.task.record_behind(self.step.clone(), Some(output.clone()))
            }
            _ => {}
        }
        Ok(outcome)
    }

    async fn run_child(&self, workflow: &str, input: Value) -> Outcome {
        let task = self.task;
        // With no records, each epoch does all its steps again.
        let number = if !task.is_durable() { self.breaks } else { 0 };
        let name = self.former_id().await?;
        let name = name.unwrap_or_else(|| task.child_name(&self.step, number).into());
        let key = Key::new(name, &input).await.map_err(failed)?;
        // A run that is not durable has no child from before, and so needs no database for a first try.
        let mut may_exist = task.is_durable();
        for delay in retry_delays() {
            let found = match self.find_or_start(workflow, &key, &input, may_exist).await? {
                Ok(child) => {
                    may_exist = true;
                    if !task.is_durable() && child.head.durability != Durability::None {
                        task.loose_children.lock().insert(child.id);
                    }
                    self.follow(child).await?
                }
                Err(refusal) => Err(refusal),
            };
            match found {
                Ok((child, end)) => return self.outcome_of(&child, end).await,
                // Waiting runs do not count against a full agent, so room will come, unless they
                // fill it.
                Err(Refusal::Full) if task.home.is_full_of_waiting(workflow) => {
                    return Err(failed(format!("`{workflow}` cannot start: {}", Refusal::Full)));
                }
                Err(refusal @ (Refusal::BadInput(_) | Refusal::AtLimit(_))) => {
                    return Err(failed(format!("`{workflow}` cannot start: {refusal}")));
                }
                Err(refusal @ (Refusal::NoVersion(_) | Refusal::Unreadable(_))) => {
                    return Err(failed(format!("its child run cannot be redriven: {refusal}")));
                }
                Err(_) => self.while_wanted(sleep(delay)).await?,
            }
        }
        unreachable!("the delays never end")
    }

    async fn find_or_start(
        &self,
        workflow: &str,
        key: &Key,
        input: &Value,
        may_exist: bool,
    ) -> Done<Result<Run, Refusal>> {
        let RunTask { home, id, head, .. } = self.task;
        let mut known = home.history.lock().child(*id, &key.text).cloned();
        if known.is_none() && may_exist {
            known = Box::pin(self.find_shared_child(&key.text)).await?;
        }
        let is_unwanted = self.withdrawn.initialized();
        if let Some(child) = known {
            let is_same = child.head.parent.as_ref().is_some_and(|parent| {
                parent.key.text == key.text && key.has_input(&parent.key.digest)
            });
            // A child is stale if it failed before a redrive, or was cancelled with its step in an
            // epoch that broke.
            let is_stale = child.head.ended.is_some_and(|ended| {
                ended.status == Status::Cancelled
                    || ended.status == Status::Failed && ended.at <= head.driven_at
            });
            // The run's departure has cancelled it, and the run has come back before its end.
            let is_ending = child.head.durability == Durability::None
                && child.head.ended.is_none()
                && child.live().is_some_and(|live| live.cancelled.initialized());
            if !is_same || is_ending && !is_unwanted {
                self.until_over(self.task.stop_child(&child)).await?;
            } else if !is_stale || is_unwanted {
                return Ok(Ok(child));
            } else if child.head.durability != Durability::None {
                let how = Redrive { takes_latest: head.takes_latest, from: None };
                return self.while_wanted(Box::pin(home.drive_again(child.id, &how, None))).await;
            }
        }
        let depth = head.parent.as_ref().map_or(0, |parent| parent.depth) + 1;
        if is_unwanted {
            return Err(cancelled());
        } else if depth > MAX_DEPTH {
            return Err(failed(format!("child runs may nest {MAX_DEPTH} deep")));
        }
        let target = self.while_wanted(home.host.active(workflow)).await?.map_err(failed)?;
        let queue =
            match self.while_wanted(check_input(H::workflow(&target.version), input)).await? {
                Ok(queue) => queue,
                Err(refusal) => return Ok(Err(refusal)),
            };
        let (parent, trace) = (Some(Parent { run: *id, key: key.clone(), depth }), head.span(*id));
        Ok(home.accept(Request { parent, trace, queue, ..Request::new(target, input.clone()) }))
    }

    /// Looks for a child in the database. It waits for that even if the step is withdrawn, as the
    /// child's result may yet count.
    async fn find_shared_child(&self, name: &str) -> Done<Option<Run>> {
        loop {
            match self.task.home.look_up(Lookup::Child { parent: self.task.id, name }).await {
                Err(_) => self.until_over(sleep(RETRY_DELAY)).await?,
                Ok(found) => return Ok(found),
            }
        }
    }

    /// Waits for a child's end, and cancels the child if the step is withdrawn. The child goes on
    /// if only the epoch ends.
    async fn follow(&self, child: Run) -> Done<Result<(Run, Arc<End>), Refusal>> {
        if self.while_wanted(child.wait()).await.is_err() {
            self.until_over(self.task.stop_child(&child)).await?;
        }
        if let Err(refusal) = child.wait().await {
            return Ok(Err(refusal));
        }
        self.task.loose_children.lock().remove(&child.id);
        let unread =
            |why| failed(format!("the result of its child run {} cannot be read: {why}", child.id));
        let end = loop {
            match self.task.home.end_of(&child).await {
                Err(error) if error.kind() == ErrorKind::NotConnected => {
                    self.until_over(sleep(RETRY_DELAY)).await?
                }
                read => break read.map_err(unread)?,
            }
        };
        Ok(end.map(|end| (child, end)).ok_or(Refusal::Unknown))
    }

    async fn until_over(&self, work: impl Future<Output = ()>) -> Done<()> {
        tokio::select! {
            biased;
            () = self.over.wait() => Err(cancelled()),
            () = work => Ok(()),
        }
    }

    async fn outcome_of(&self, child: &Run, end: Arc<End>) -> Outcome {
        let (id, failure) = (child.id, end.failure.clone());
        let mut stored = Vec::with_capacity(end.value.blobs.len());
        for (_, blob) in &end.value.blobs {
            consume_budget().await;
            // An end's bytes are not in the store, so this neither blocks nor copies.
            let bytes = blob.contents().map_err(failed)?;
            stored.push(self.task.home.host.store_bytes(self.version, bytes).await);
        }
        let value = blocking_if_large(end.bytes(), move || {
            let pointers = end.value.blobs.iter().map(|(pointer, _)| pointer.clone());
            Json { text: end.value.text.to_owned(), blobs: pointers.zip(stored).collect() }
                .to_value()
        });
        let value = value.await.map_err(failed)?;
        let Some(mut failure) = failure else { return Ok(value) };
        if failure.kind == FailureKind::Cancelled {
            return Err(failed(format!("its child run {id} was cancelled")));
        }
        failure.is_deliberate = false;
        let step = failure.step.take().map(|step| format!(", step `{step}`")).unwrap_or_default();
        let trace = failure.trace.take().unwrap_or_default();
        (failure.data, failure.trace) = (value, Some(format!("In child run {id}{step}\n{trace}")));
        Err(failure)
    }
}
