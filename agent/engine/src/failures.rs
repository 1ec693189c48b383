//! A failure inside a `try`.
//!
//! The op ends with a failure token in place of a value, and so does each op that waits for it, up
//! to the `Finish` of that part of the `try`. So every op still ends once, and no count goes wrong.
//! To hurry that, the `try` is told at once, and sends a cancellation to each node with ops in the
//! part.

use std::sync::Arc;

use levada_proto::peer::{FailureToken, MessageKind};
use levada_proto::{Failure, Scope, Value};
use levada_workflow::OpKind;

use crate::routes::Routes;
use crate::state::Engine;
use crate::types::{CallId, Place};

/// Adds to a failure the step and the items at which it happened.
pub(crate) fn locate(routes: &Routes, place: &Place, mut failure: Box<Failure>) -> Box<Failure> {
    let graph = routes.graph();
    failure.step = Some(graph.op(place.op).label.clone());
    failure.items = graph.items_and_iterations(place.op, &place.scope).0;
    failure.shorten();
    failure
}

impl Engine {
    pub(crate) fn fail_step(&mut self, routes: &Routes, place: Place, failure: Box<Failure>) {
        let failure = locate(routes, &place, failure);
        self.fail_op(routes, place, failure.into());
    }

    pub(crate) fn fail_op(&mut self, routes: &Routes, place: Place, failure: Arc<Failure>) {
        if routes.graph().guards(place.op).next().is_none() {
            return self.fail_run(place.epoch, Box::new(Arc::unwrap_or_clone(failure)));
        }
        self.raise(routes, &place, failure.clone());
        let failure_token = Err(FailureToken::Failed(failure));
        match routes.graph().op(place.op).kind {
            OpKind::Finish(_) => self.leave_body(routes, place, failure_token),
            _ => self.end_op(routes, place, failure_token),
        }
    }

    /// Reports a failure to the nearest `try`. If the message is lost, so is the epoch.
    pub(crate) fn raise(&mut self, routes: &Routes, place: &Place, failure: Arc<Failure>) {
        let graph = routes.graph();
        let Some(part) = graph.guards(place.op).next().map(|guard| graph.body(guard)) else {
            return;
        };
        let (finish, scope) = (part.finish(), Scope::from_slice(&place.scope[..part.depth]));
        let (owner, data) = (routes.of(finish, &scope).owner, failure.data.clone());
        self.send(owner, MessageKind::Raised { epoch: place.epoch, finish, scope, failure }, data);
    }

    /// Cancels a part of a `try` on each node with ops in that part. Called at the `try`'s node.
    pub(crate) fn cancel_scope(&mut self, routes: &Routes, finish: Place, reason: Arc<Failure>) {
        for &node in routes.of(finish.op, &finish.scope).subscribers.keys() {
            let Some(run) = self.runs.get(&finish.epoch) else { return };
            if !self.links.is_up(node) {
                return self.break_epoch(finish.epoch, node);
            }
            let (context, scope, reason) =
                (run.context.clone(), finish.scope.clone(), reason.clone());
            self.send(
                node,
                MessageKind::CancelScope { context, finish: finish.op, scope, reason },
                Value::Null,
            );
        }
        self.hear_cancellation(routes, finish, reason);
    }

    pub(crate) fn hear_cancellation(
        &mut self,
        routes: &Routes,
        finish: Place,
        reason: Arc<Failure>,
    ) {
        let Some(run) = self.runs.get_mut(&finish.epoch) else { return };
        run.set_cancellation(&finish, reason);
        let from_here = run.calls.range((finish.scope.clone(), CallId(0))..);
        let inside = from_here.take_while(|(scope, _)| scope.starts_with(&finish.scope));
        let stopped: Vec<_> = inside
            .filter_map(|(_, id)| Some((*id, run.cancellation(&self.calls[id].place)?)))
            .collect();
        for (id, reason) in stopped {
            self.stop_call(routes, id, FailureToken::Stopped(reason));
        }
        self.forget_if_done(finish.epoch);
    }
}
