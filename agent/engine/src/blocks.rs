//! Opens the bodies of blocks, and takes their values.

use std::sync::Arc;

use levada_proto::peer::FailureToken;
use levada_proto::{Failure, FailureKind, Value};
use levada_workflow::{BodyId, OpKind, Tolerance};

use crate::decide::bad_expression;
use crate::routes::Routes;
use crate::state::{Block, Engine, Foreach, Run};
use crate::types::{OpEnd, Place};

/// How many items of a `foreach` with no `concurrency` are under way at once.
pub const DEFAULT_WINDOW: u32 = 1024;

impl Run {
    /// Returns the number of a loop's next iteration, and how the previous one ended.
    pub fn next_iteration(&mut self, block: &Place) -> Option<(u32, OpEnd)> {
        if let Block::Loop(iteration, end) = self.block(block)? {
            Some((*iteration, end.clone()))
        } else {
            None
        }
    }

    fn foreach(&mut self, block: &Place) -> Option<&mut Foreach> {
        if let Block::Foreach(foreach) = self.block(block)? { Some(foreach) } else { None }
    }
}

impl Engine {
    /// Opens a body of `block` by ending the body's `Start` with `value`. `entry` is what the block
    /// adds to the scope.
    pub(crate) fn open_body(
        &mut self,
        routes: &Routes,
        block: &Place,
        body: BodyId,
        entry: Option<u32>,
        value: Value,
    ) {
        let scope = block.scope.iter().copied().chain(entry).collect();
        let op = routes.graph().body(body).start();
        self.end_op(routes, Place { epoch: block.epoch, op, scope }, Ok(value));
    }

    /// Passes a body's end to the block that opened it. The body's `Finish` is on that block's
    /// node. No block opened the workflow's own body, so its end is the run's success.
    pub(crate) fn leave_body(&mut self, routes: &Routes, finish: Place, end: OpEnd) {
        let graph = routes.graph();
        let Some(owner) = graph.body(graph.op(finish.op).body).owner else {
            return self.succeed(finish.epoch, end.expect("failure tokens stay inside a `try`"));
        };
        let mut block = Place { op: owner, ..finish.clone() };
        let kind = &graph.op(owner).kind;
        let entry = if matches!(kind, OpKind::Switch(_)) { None } else { block.scope.pop() };
        if matches!(kind, OpKind::Try(_)) {
            return self.leave_part(routes, block, finish, end);
        }
        self.end_op(routes, finish, Ok(Value::Null));
        let Some(run) = self.runs.get_mut(&block.epoch) else { return };
        let is_under_way = run.block(&block).is_some();
        match (kind, entry) {
            (OpKind::Foreach { .. }, Some(item)) if is_under_way => {
                self.end_item(routes, block, item, end)
            }
            (OpKind::Loop { .. }, Some(iteration)) if is_under_way => {
                run.ready.push(block.clone(), self.cause);
                self.run_queue.extend(run.ready.schedule().then_some(block.epoch));
                self.keep_block(&block, Block::Loop(iteration + 1, end));
            }
            (OpKind::Switch(_), _) => self.end_op(routes, block, end),
            // The block began before this node restarted.
            _ => self.break_epoch(block.epoch, self.node()),
        }
    }

    pub(crate) fn begin_foreach(&mut self, routes: &Routes, block: Place, items: Value) {
        let foreach = Foreach {
            items,
            results: Vec::new(),
            open: 0,
            failed: 0,
            failure_token: None,
            tolerated: 0,
        };
        self.keep_block(&block, Block::Foreach(foreach));
        self.slide_window(routes, block);
    }

    pub(crate) fn begin_iteration(
        &mut self,
        routes: &Routes,
        block: Place,
        body: BodyId,
        iteration: u32,
        state: Value,
    ) {
        self.keep_block(&block, Block::Loop(iteration, Ok(Value::Null)));
        self.open_body(routes, &block, body, Some(iteration), state);
    }

    /// Stores the state of a block that is under way.
    pub(crate) fn keep_block(&mut self, place: &Place, block: Block) {
        if let Some(run) = self.runs.get_mut(&place.epoch) {
            run.slot(place.op, &place.scope).block = Some(Box::new(block));
        }
    }

    fn end_item(&mut self, routes: &Routes, block: Place, item: u32, end: OpEnd) {
        let run = self.runs.get_mut(&block.epoch).expect("the block is under way");
        let foreach = run.foreach(&block).expect("the block is under way");
        let mut too_many = None;
        if let OpKind::Foreach { tolerance: Some(tolerance), .. } = routes.graph().op(block.op).kind
            && let (Ok(error), Value::List(items)) = (&end, &foreach.items)
            && Tolerance::has_failed(error)
        {
            let allowed = tolerance.allowed(items.len());
            foreach.tolerated += 1;
            too_many = (foreach.tolerated == allowed + 1).then(|| one_too_many(error, allowed));
        }
        match too_many.clone().map_or(end, |failure| Err(FailureToken::Failed(failure))) {
            Ok(value) => foreach.results[item as usize] = value,
            Err(failure_token) => {
                foreach.failed += 1;
                foreach.failure_token = foreach
                    .failure_token
                    .take()
                    .filter(|first| matches!(first, FailureToken::Failed(_)))
                    .or(Some(failure_token));
            }
        }
        foreach.open -= 1;
        run.open_items -= 1;
        self.counters.close_items(1);
        match too_many {
            Some(failure) if routes.graph().guards(block.op).next().is_none() => {
                return self.fail_run(block.epoch, Box::new(Arc::unwrap_or_clone(failure)));
            }
            Some(failure) => self.raise(routes, &block, failure),
            None => {}
        }
        self.slide_window(routes, block);
    }

    /// Begins as many items as there is room for, or ends the `foreach` after its last.
    fn slide_window(&mut self, routes: &Routes, block: Place) {
        let OpKind::Foreach { concurrency, tolerance, body, .. } = routes.graph().op(block.op).kind
        else {
            unreachable!("only a foreach has a window")
        };
        while let crowded = self.is_crowded(block.epoch)
            && let Some(run) = self.runs.get_mut(&block.epoch)
        {
            let is_catching_up = run.is_catching_up();
            let cancellation = run.cancellation(&block).filter(|_| !is_catching_up);
            let window = concurrency.unwrap_or(DEFAULT_WINDOW);
            let foreach = run.foreach(&block).expect("the block is under way");
            foreach.failure_token =
                foreach.failure_token.take().or(cancellation.map(FailureToken::Stopped));
            // Failed items keep their places, so a replay opens all that may have been open before.
            let has_room = foreach.open + foreach.failed < window
                && (foreach.open == 0 || !crowded)
                && (foreach.failure_token.is_none() || is_catching_up);
            let Value::List(items) = &foreach.items else { unreachable!("`decide` checked it") };
            let index = foreach.results.len();
            match items.get(index).filter(|_| has_room).cloned() {
                Some(item) => {
                    foreach.results.push(Value::Null);
                    foreach.open += 1;
                    run.open_items += 1;
                    self.counters.open_item();
                    self.open_body(routes, &block, body, Some(index as u32), item);
                }
                None if foreach.open > 0 => return,
                None => {
                    let (results, failure_token) =
                        (std::mem::take(&mut foreach.results), foreach.failure_token.take());
                    let gather = || match tolerance {
                        Some(_) => Tolerance::gather(results),
                        None => Value::list(results).within_limits(),
                    };
                    return match failure_token
                        .map_or_else(|| gather().map(Ok), |failure_token| Ok(Err(failure_token)))
                    {
                        Ok(end) => self.end_op(routes, block, end),
                        Err(error) => self.fail_step(routes, block, bad_expression(error)),
                    };
                }
            }
        }
    }
}

/// Returns the failure of a `foreach` from the `error` of the item that `tolerate` had no room for.
fn one_too_many(error: &Value, allowed: usize) -> Arc<Failure> {
    let mut failure =
        Failure::from_value(error).unwrap_or_else(|| Failure::new(FailureKind::Failed, ""));
    failure.message +=
        &format!(" (`tolerate` allows {allowed} failed item(s), and this is one more)");
    failure.into()
}
