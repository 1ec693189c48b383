//! A `try` at its node: it opens one part after another, and stops a part in which a step has
//! failed.

use std::sync::Arc;

use levada_proto::peer::{FailureToken, RunContext};
use levada_proto::{Durability, Failure, FailureKind, RunId, Scope, Value};
use levada_workflow::{OpKind, Try};

use crate::failures::locate;
use crate::progress::{Part, Progress};
use crate::routes::Routes;
use crate::state::{Block, Body, Engine, Run, TryState};
use crate::types::{OpEnd, Place, Recall, too_large};

impl Run {
    fn attempt(&mut self, block: &Place) -> Option<&mut TryState> {
        if let Block::Try(attempt) = self.block(block)? { Some(attempt) } else { None }
    }
}

impl Engine {
    pub(crate) fn begin_try(&mut self, routes: &Routes, block: Place) {
        let RunContext { replays: awaits_home, redrives, .. } = self.runs[&block.epoch].context;
        // Record the block's start, so that a replay under a cancellation can tell whether its
        // `finally` is due.
        let is_unrecorded = has_finally(routes, &block);
        let progress = Progress::new(redrives, 0);
        let attempt = TryState { progress, is_unrecorded, awaits_home, body: Body::Closed };
        self.keep_block(&block, Block::Try(attempt));
        if awaits_home {
            self.recall(block, Ok(Value::Null))
        } else {
            self.advance_try(routes, block)
        }
    }

    /// Resumes a `try` after the home has written its record, or has looked for one.
    pub(crate) fn resume_try(
        &mut self,
        routes: &Routes,
        block: Place,
        was_recall: bool,
        answer: Result<Recall, Box<Failure>>,
    ) {
        let Some(run) = self.runs.get_mut(&block.epoch) else { return };
        let (redrives, cancellation) = (run.context.redrives, run.cancellation(&block));
        let Some(attempt) = run.attempt(&block) else { return };
        attempt.awaits_home = false;
        match answer {
            Ok(Recall::Missing(_)) => {}
            Ok(Recall::Found(record)) => {
                let Some(progress) = Progress::from_record(&record) else {
                    let message = format!(
                        "the record of `{}` cannot be read",
                        routes.graph().op(block.op).label
                    );
                    return self.fail_run(block.epoch, Failure::new(FailureKind::Crashed, message));
                };
                attempt.is_unrecorded &= !progress.has_begun;
                attempt.progress = Progress { redrives, has_begun: true, ..progress };
            }
            Err(refusal) => {
                attempt.progress.replace_values(locate(routes, &block, refusal).into());
                attempt.is_unrecorded = true;
            }
        }
        match cancellation.filter(|_| was_recall && attempt.is_unrecorded) {
            Some(reason) => self.end_op(routes, block, Err(FailureToken::Stopped(reason))),
            None => self.advance_try(routes, block),
        }
    }

    /// Tells a `try` of a failure in one of its parts. The report may come late, when the part has
    /// ended.
    pub(crate) fn hear_of_failure(&mut self, finish: Place, failure: Arc<Failure>) {
        let Some(run) = self.runs.get_mut(&finish.epoch) else { return };
        let routes = run.routes.clone();
        let part = routes.graph().op(finish.op).body;
        let Some(op) = routes.graph().body(part).owner else { return };
        let OpKind::Try(parts) = routes.graph().op(op).kind else { return };
        let mut block = Place { op, ..finish };
        block.scope.pop();
        if let Some(attempt) = run.attempt(&block)
            && matches!(attempt.body, Body::Open { .. })
            && attempt.progress.body(parts) == Some(part)
            && attempt.progress.failure.is_none()
        {
            attempt.progress.failure = Some(failure);
            // Unless the part holds a `finally`, a crash now is as if nothing had failed.
            attempt.is_unrecorded = routes.graph().body(part).holds_finally;
            self.advance_try(&routes, block);
        }
    }

    /// Ends a run with `failure`, after its handlers. Called only at the home.
    pub(crate) fn unwind(&mut self, id: RunId, failure: Box<Failure>) {
        let Some(&epoch) = self.home_epochs.get(&id) else { return };
        let run = self.runs.get_mut(&epoch).expect("it is live");
        let routes = run.routes.clone();
        let Some(op) = routes.graph().outer_try() else { return self.fail_run(epoch, failure) };
        run.unwind = Some(failure.into());
        self.advance_try(&routes, Place { epoch, op, scope: Scope::new() });
    }

    pub(crate) fn leave_part(&mut self, routes: &Routes, block: Place, finish: Place, end: OpEnd) {
        let Some(run) = self.runs.get_mut(&block.epoch) else { return };
        let Some(attempt) = run.attempt(&block) else {
            // The block began before this node restarted.
            return self.break_epoch(block.epoch, self.node());
        };
        let body = std::mem::replace(&mut attempt.body, Body::Ended(end));
        let failure = attempt.progress.failure.as_deref();
        let cancellation =
            failure.filter(|_| matches!(body, Body::Open { is_cancelled: true })).map(reason);
        self.end_op(
            routes,
            finish,
            cancellation.map_or(Ok(Value::Null), |reason| Err(FailureToken::Stopped(reason))),
        );
        self.advance_try(routes, block);
    }

    fn advance_try(&mut self, routes: &Routes, block: Place) {
        let graph = routes.graph();
        let parts = parts_of(routes, &block);
        let Some(run) = self.runs.get_mut(&block.epoch) else { return };
        let RunContext { durability, max_value_bytes, .. } = run.context;
        let (is_outer, is_stopping) =
            (graph.outer_try() == Some(block.op), run.cancellation(&block).is_some());
        let unwind = run.unwind.clone().filter(|_| is_outer);
        let Some(attempt) = run.attempt(&block).filter(|attempt| !attempt.awaits_home) else {
            return;
        };
        let TryState { progress, is_unrecorded, body, .. } = attempt;
        if unwind.is_some() && progress.failure.is_none() && progress.part == Part::Try {
            (progress.failure, *is_unrecorded) = (unwind, true);
        }
        if let Body::Ended(end) = body {
            let next = if is_outer {
                // The home would refuse such an output too, but only after `on_failure` was due.
                let keep = |output| match too_large("the run's result", &output, max_value_bytes) {
                    Some(failure) => Err(FailureToken::Failed(failure.into())),
                    None => Ok(output),
                };
                progress.leave_outer_part(parts, end.clone().and_then(keep))
            } else {
                progress.leave_part(parts, end.clone(), is_stopping)
            };
            match next {
                Some(Err(FailureToken::Failed(failure))) => {
                    return self.fail_op(routes, block, failure);
                }
                Some(end) => return self.end_op(routes, block, end),
                None => (*body, *is_unrecorded) = (Body::Closed, true),
            }
        }
        if std::mem::take(is_unrecorded) && durability != Durability::None {
            let record = progress.to_record();
            attempt.awaits_home = true;
            return self.record(block, record);
        }
        let (part, entry) = (progress.body(parts).unwrap_or(parts.body), progress.generation);
        let before =
            std::mem::replace(body, Body::Open { is_cancelled: progress.failure.is_some() });
        let is_new = !matches!(before, Body::Open { is_cancelled: true });
        let cancellation = progress.failure.as_deref().filter(|_| is_new).map(reason);
        let error = progress.error.as_ref().map_or(Value::Null, |error| error.to_value());
        if let Some(reason) = cancellation {
            let scope = block.scope.iter().copied().chain([entry]).collect();
            let finish = Place { epoch: block.epoch, op: graph.body(part).finish(), scope };
            self.cancel_scope(routes, finish, reason);
        }
        if matches!(before, Body::Closed) {
            self.open_body(routes, &block, part, Some(entry), error);
        }
    }
}

fn has_finally(routes: &Routes, block: &Place) -> bool {
    parts_of(routes, block).finally.is_some() && routes.graph().outer_try() != Some(block.op)
}

fn parts_of(routes: &Routes, block: &Place) -> Try {
    let OpKind::Try(parts) = routes.graph().op(block.op).kind else {
        unreachable!("it is a `try`")
    };
    parts
}

/// Returns the reason for the cancellation that `failure` causes. A `finally` around the other,
/// cancelled steps sees it as `error`.
fn reason(failure: &Failure) -> Arc<Failure> {
    match &failure.step {
        Some(step) => Failure::new(FailureKind::Cancelled, format!("step `{step}` failed")).into(),
        None => Failure::new(failure.kind, failure.message.clone()).into(),
    }
}
