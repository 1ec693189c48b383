//! Runs an op that is ready, and tells the nodes that wait for it when it ends.

use levada_proto::peer::{FailureToken, Message, MessageKind};
use levada_proto::{Epoch, Value};
use levada_workflow::{OpKind, TimeSlice};

use crate::actions::Action;
use crate::decide::{Decision, Move, Surroundings, bad_expression, decide};
use crate::evaluation::{Evaluated, Evaluation, Finding, Origin};
use crate::routes::Routes;
use crate::state::{Engine, OpenCall, Run, Stage};
use crate::types::{MAX_RECORDS, OpEnd, Place, Recall};

impl Engine {
    /// Runs one op that is ready, or returns false if none is. Runs are served round-robin, so that
    /// one with many ops holds up no other. An op takes about a millisecond at most.
    pub fn advance(&mut self) -> bool {
        while let Some(epoch) = self.run_queue.pop_front() {
            let Some(run) = self.runs.get_mut(&epoch) else { continue };
            let Some((place, cause)) = run.ready.pop() else { continue };
            self.run_queue.extend(run.ready.schedule().then_some(epoch));
            self.cause = cause;
            self.run_op(place, None);
            return true;
        }
        false
    }

    pub(crate) fn take_evaluation(&mut self, Evaluated(finding): Evaluated) {
        let (decision, Origin { place, cause, waiter }) = match finding {
            Finding::Decided(decision, origin) => (decision, origin),
            Finding::Unpacked(request, record) => {
                return self.hear_home(request, Ok(Recall::Found(record)));
            }
        };
        if let Some(run) = self.runs.get_mut(&place.epoch)
            && run.ready.end_evaluation(&waiter)
        {
            self.run_queue.extend(run.ready.schedule().then_some(place.epoch));
            self.cause = cause;
            self.run_op(place, Some(decision));
        }
    }

    /// Runs an op. `evaluated` is its decision, if another thread has made that. A loop's op is run
    /// before each iteration.
    fn run_op(&mut self, place: Place, evaluated: Option<Decision>) {
        let Some(run) = self.runs.get_mut(&place.epoch) else { return };
        let routes = run.routes.clone();
        if !run.has_captures(&routes, &place) {
            return;
        }
        let kind = &routes.graph().op(place.op).kind;
        let iteration =
            matches!(kind, OpKind::Loop { .. }).then(|| run.next_iteration(&place)).flatten();
        let skipped =
            skip(run, &routes, &place, iteration.as_ref().map_or(0, |iteration| iteration.0));
        let Some(decided) = skipped.or(evaluated).or_else(|| {
            let (id, scheduled_at) = (run.context.run, run.context.scheduled_at);
            let surroundings =
                Surroundings { run: id, scheduled_at, scope: place.scope.clone(), iteration };
            let value_of = |op| run.value(op, &place.scope);
            let quick = TimeSlice::try_short(|slice| decide(kind, &surroundings, &value_of, slice));
            if quick.is_none()
                && let Some(waiter) = run.ready.begin_evaluation(&place, self.cause)
            {
                let origin = Origin { place: place.clone(), cause: self.cause, waiter };
                let value_of = |op| run.value(op, &place.scope);
                let evaluation = Evaluation::new(&routes, surroundings, value_of, origin);
                self.actions.push_back(Action::Evaluate(Box::new(evaluation)));
            }
            quick
        }) else {
            return;
        };
        if !matches!(decided, Ok(Move::Iterate(..))) {
            run.finish_reading(&routes, &place);
        }
        match decided {
            Ok(Move::End(end)) => self.end_op(&routes, place, end),
            Ok(Move::Call(arguments)) if run.context.replays => self.recall(place, Ok(arguments)),
            Err(failure) if run.context.replays && matches!(kind, OpKind::Call(_)) => {
                self.recall(place, Err(failure))
            }
            Ok(Move::Call(arguments)) => {
                self.begin_call(&routes, OpenCall::new(place, arguments, Stage::Queued))
            }
            Ok(Move::Wait(wait)) => self.begin_wait(place, wait),
            Ok(Move::Enter(body)) => self.open_body(&routes, &place, body, None, Value::Null),
            Ok(Move::FanOut(items)) => self.begin_foreach(&routes, place, items),
            Ok(Move::Iterate(body, iteration, state)) => {
                self.begin_iteration(&routes, place, body, iteration, state)
            }
            Ok(Move::Try) => self.begin_try(&routes, place),
            Ok(Move::Leave(end)) => self.leave_body(&routes, place, end),
            Ok(Move::Raise(failure)) => self.fail_op(&routes, place, failure.into()),
            Err(failure) => self.fail_step(&routes, place, failure),
        }
    }

    /// Ends one of this node's ops: tells the other nodes that wait for it, and counts it here.
    pub(crate) fn end_op(&mut self, routes: &Routes, place: Place, end: OpEnd) {
        let (route, epoch) = (routes.of(place.op, &place.scope), place.epoch);
        let Some(Run { context, .. }) = self.runs.get(&epoch) else { return };
        let plan = context.plan;
        for (&node, &needs_value) in &route.subscribers {
            let Some(sequence) = self.links.sequence(node) else {
                return self.break_epoch(epoch, node);
            };
            let (scope, failure_token, cause) =
                (place.scope.clone(), end.as_ref().err().cloned(), self.cause);
            let kind = MessageKind::Ended {
                context: context.clone(),
                op: place.op,
                scope,
                failure_token,
                cause,
            };
            let value = match &end {
                Ok(value) if needs_value => value.clone(),
                Err(FailureToken::Failed(failure)) => failure.data.clone(),
                _ => Value::Null,
            };
            self.actions.push_back(Action::Send(node, Message { sequence, kind, value }));
        }
        if let Ok(value) = &end {
            let from = place.op;
            let passed =
                |&(to, pushed)| Action::Passed { plan, from, to, value: value.clone(), pushed };
            self.actions.extend(route.edges.iter().map(passed));
        }
        self.observe_end(routes, place, end);
    }

    /// Counts the end of an op of any node, and queues the run if that makes ops ready here.
    pub(crate) fn observe_end(&mut self, routes: &Routes, place: Place, end: OpEnd) {
        let Some(run) = self.runs.get_mut(&place.epoch) else { return };
        run.record_end(routes, &place, end, self.cause);
        self.run_queue.extend(run.ready.schedule().then_some(place.epoch));
        self.forget_if_done(place.epoch);
    }

    /// Drops another home's epoch if it has no frame or guest call left here.
    pub(crate) fn forget_if_done(&mut self, epoch: Epoch) {
        if epoch.home != self.node()
            && self
                .runs
                .get(&epoch)
                .is_some_and(|run| run.frame_count() == 0 && run.guests.is_empty())
        {
            self.runs.remove(&epoch);
        }
    }
}

/// Returns what an op inside a `try` does instead of running, or None if it may run.
fn skip(run: &mut Run, routes: &Routes, place: &Place, iteration: u32) -> Option<Decision> {
    let graph = routes.graph();
    graph.guards(place.op).next()?;
    let kind = &graph.op(place.op).kind;
    // An op that only computes goes on, since a `finally` may read it.
    let is_pure = matches!(kind, OpKind::Compute(_) | OpKind::Finish(_));
    let is_cancellable = !is_pure && (!run.is_catching_up() || iteration >= MAX_RECORDS);
    let failure_token = run.slot(place.op, &place.scope).failure_token.take();
    if let Some(failure_token) = failure_token
        .or_else(|| run.cancellation(place).filter(|_| is_cancellable).map(FailureToken::Stopped))
    {
        let then = if matches!(kind, OpKind::Finish(_)) { Move::Leave } else { Move::End };
        return Some(Ok(then(Err(failure_token))));
    }
    let mut captures = routes.of(place.op, &place.scope).captures.iter();
    let lacking =
        captures.find(|captured| run.slot(**captured, &place.scope).failure_token.is_some())?;
    Some(Err(bad_expression(format!("`{}` has no value", graph.op(*lacking).label))))
}
