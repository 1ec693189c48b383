//! Runs an op that is ready, and spreads the news when one ends.

use levada_proto::peer::{Message, News};
use levada_proto::value::{Entries, unless_slow};
use levada_proto::{Failure, FailureKind, Scope, Value};
use levada_workflow::{BodyId, Case, Formula, OpKind, Source};

use crate::frame::{Fan, Run};
use crate::routes::Routes;
use crate::{Action, Engine, Place};

/// How many items of a `foreach` with no `concurrency` are under way at once.
const DEFAULT_WINDOW: u32 = 1024;

/// Past this many open items in a run on one node, each `foreach` goes one item at a time. Without
/// it, nested windows would multiply.
const MAX_OPEN_ITEMS: u32 = 4096;

/// The same, over all runs.
const MAX_OPEN_ITEMS_IN_ALL: u32 = 65_536;

const MAX_MESSAGE_BYTES: usize = 64 << 10;

/// What an op does, once its expressions have their values.
enum Move {
    End(Value),
    Call(Value),
    Enter(BodyId),
    FanOut(Value),
    Leave(Value),
}

impl Engine {
    pub(crate) fn run_op(&mut self, place: Place) {
        let Some(run) = self.runs.get_mut(&place.epoch) else { return };
        let routes = run.routes.clone();
        if !run.has_captures(&routes, &place) {
            return;
        }
        let kind = &routes.graph().op(place.op).kind;
        let decided = match unless_slow(|| decide(run, &place, kind)) {
            Ok(decided) => decided,
            Err(slow) => {
                self.actions.extend(self.postponed.is_empty().then_some(Action::Prepare(slow)));
                return self.postponed.push(place);
            }
        };
        run.finish_reading(&routes, &place);
        match decided {
            Ok(Move::End(value)) => self.end_op(&routes, place, value),
            Ok(Move::Call(arguments)) if run.ticket.replays => self.recall(place, arguments),
            Ok(Move::Call(arguments)) => self.begin_call(&routes, place, arguments, 1),
            Ok(Move::Enter(body)) => {
                let op = routes.graph().body(body).ops[0];
                self.end_op(&routes, Place { op, ..place }, Value::Null);
            }
            Ok(Move::FanOut(items)) => {
                let fan = Fan { items, results: Vec::new(), open: 0 };
                run.slot(place.op, &place.scope).fan = Some(Box::new(fan));
                self.slide_window(&routes, place);
            }
            Ok(Move::Leave(value)) => self.leave_body(&routes, place, value),
            Err(failure) => self.fail_step(&routes, &place, failure),
        }
    }

    /// Ends one of this node's ops.
    pub(crate) fn end_op(&mut self, routes: &Routes, place: Place, value: Value) {
        let (route, epoch) = (routes.of(place.op, &place.scope), place.epoch);
        let Some(Run { ticket, .. }) = self.runs.get(&epoch) else { return };
        let plan = ticket.plan;
        for (&node, &needs_value) in &route.hearers {
            let Some(stamp) = self.links.stamp(node) else { return self.get_stuck(epoch, node) };
            let news =
                News::Ended { ticket: ticket.clone(), op: place.op, scope: place.scope.clone() };
            let value = if needs_value { value.clone() } else { Value::Null };
            self.actions.push_back(Action::Send(node, Message { stamp, news, value }));
        }
        let from = place.op;
        let edges = route.edges.iter();
        self.actions.extend(edges.map(|&(to, pushed)| Action::Passed {
            plan,
            from,
            to,
            value: value.clone(),
            pushed,
        }));
        self.observe_end(routes, place, value);
    }

    pub(crate) fn observe_end(&mut self, routes: &Routes, place: Place, value: Value) {
        let Some(run) = self.runs.get_mut(&place.epoch) else { return };
        run.record_end(routes, &place, value, &mut self.ready);
        if run.frame_count() == 0 && place.epoch.home != self.next_epoch.home {
            self.runs.remove(&place.epoch);
        }
    }

    pub(crate) fn fail_step(&mut self, routes: &Routes, place: &Place, mut failure: Box<Failure>) {
        failure.step = Some(routes.graph().op(place.op).label.clone());
        failure.items = place.scope.clone();
        for text in failure.types.iter_mut().chain([&mut failure.message]) {
            text.truncate(text.floor_char_boundary(MAX_MESSAGE_BYTES));
        }
        self.fail_run(place.epoch, failure);
    }

    /// A body's `Finish` is on the node of the block that opened it.
    fn leave_body(&mut self, routes: &Routes, finish: Place, value: Value) {
        let graph = routes.graph();
        let Some(owner) = graph.body(graph.op(finish.op).body).owner else {
            return self.succeed(finish.epoch, value);
        };
        let mut block = Place { op: owner, ..finish.clone() };
        self.observe_end(routes, finish, Value::Null);
        if matches!(graph.op(owner).kind, OpKind::Switch(_)) {
            return self.end_op(routes, block, value);
        }
        let Some(run) = self.runs.get_mut(&block.epoch) else { return };
        let item = block.scope.pop().expect("a foreach's body has an item in its scope");
        let Some(fan) = run.slot(owner, &block.scope).fan.as_mut() else {
            // The block began before this node restarted.
            return self.get_stuck(block.epoch, self.node());
        };
        fan.results[item as usize] = value;
        fan.open -= 1;
        run.open_items -= 1;
        self.open_items -= 1;
        self.slide_window(routes, block);
    }

    /// Begins as many items as there is room for, or ends the `foreach` after its last.
    fn slide_window(&mut self, routes: &Routes, block: Place) {
        let OpKind::Foreach { concurrency, body, .. } = routes.graph().op(block.op).kind else {
            unreachable!("only a foreach has a window")
        };
        while let Some(run) = self.runs.get_mut(&block.epoch) {
            let crowded =
                run.open_items >= MAX_OPEN_ITEMS || self.open_items >= MAX_OPEN_ITEMS_IN_ALL;
            let window = if crowded { 1 } else { concurrency.unwrap_or(DEFAULT_WINDOW) };
            let slot = run.slot(block.op, &block.scope);
            let fan = slot.fan.as_mut().expect("the block is under way");
            let Value::List(items) = &fan.items else { unreachable!("`decide` checked it") };
            let index = fan.results.len();
            match items.get(index).cloned() {
                Some(item) if fan.open < window => {
                    fan.results.push(Value::Null);
                    fan.open += 1;
                    run.open_items += 1;
                    self.open_items += 1;
                    let scope: Scope = block.scope.iter().copied().chain([index as u32]).collect();
                    let op = routes.graph().body(body).ops[0];
                    self.end_op(routes, Place { epoch: block.epoch, op, scope }, item);
                }
                None if fan.open == 0 => {
                    let results = std::mem::take(&mut fan.results);
                    slot.fan = None;
                    return match Value::list(results).within_limits() {
                        Ok(list) => self.end_op(routes, block, list),
                        Err(error) => self.fail_step(routes, &block, bad_expression(error)),
                    };
                }
                _ => return,
            }
        }
    }
}

fn decide(run: &Run, place: &Place, kind: &OpKind) -> Result<Move, Box<Failure>> {
    let read = |source| match source {
        Source::Op(op) => run.value(op, &place.scope),
        Source::Index(depth) => Value::Int(place.scope[depth].into()),
        Source::Run => Value::map(Entries::from_iter([
            ("id".into(), run.ticket.run.to_string().as_str().into()),
            ("scheduled_at".into(), Value::Null),
        ])),
        Source::Null => Value::Null,
    };
    let evaluate = |formula: &Formula| formula.evaluate(&read).map_err(bad_expression);
    let unpacked = |formula| evaluate(formula)?.unpacked().cloned().map_err(bad_expression);
    let wrong = |what: &str, found: Value| {
        Err(bad_expression(format!("{what}, but it is {}", found.type_name())))
    };
    match kind {
        OpKind::Start => unreachable!("a start has nothing to wait for"),
        OpKind::Compute(formula) => Ok(Move::End(evaluate(formula)?)),
        OpKind::Finish(formula) => Ok(Move::Leave(evaluate(formula)?)),
        OpKind::Fail(formula) => Err(raised(unpacked(formula)?)),
        OpKind::Call(call) => match unpacked(&call.arguments)? {
            arguments @ Value::Map(_) => Ok(Move::Call(arguments)),
            other => wrong("`with` must be a map of arguments", other),
        },
        OpKind::Foreach { list, .. } => match unpacked(list)? {
            items @ Value::List(_) => Ok(Move::FanOut(items)),
            other => wrong("`foreach` must be a list", other),
        },
        OpKind::Switch(cases) => {
            for Case { when, body } in cases {
                match when.as_ref().map_or(Ok(Value::Bool(true)), unpacked)? {
                    Value::Bool(true) => return Ok(Move::Enter(*body)),
                    Value::Bool(false) => {}
                    other => return wrong("`when` must be true or false", other),
                }
            }
            Ok(Move::End(Value::Null))
        }
    }
}

fn bad_expression(message: impl ToString) -> Box<Failure> {
    Failure::new(FailureKind::Expression, message.to_string())
}

/// What a `fail` step raises: a message, or a map of `type`, `message` and `data`.
fn raised(value: Value) -> Box<Failure> {
    let text = |value: &Value| match value.unpacked() {
        Ok(Value::Text(text)) => Some(text.to_string()),
        Ok(Value::Null) | Err(_) => None,
        Ok(other) => other.to_json().ok().map(|json| json.text),
    };
    let mut failure = Failure::new(FailureKind::Failed, "");
    let message = match &value {
        Value::Map(entries)
            if ["type", "message", "data"].iter().any(|k| entries.contains_key(*k)) =>
        {
            failure.types.extend(entries.get("type").and_then(text));
            failure.data = entries.get("data").cloned().unwrap_or_default();
            entries.get("message").and_then(text)
        }
        other => text(other),
    };
    failure.message = message.unwrap_or_default();
    failure
}
