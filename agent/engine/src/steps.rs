//! Runs an op that is ready, and spreads the news when one ends.

use std::time::{Duration, UNIX_EPOCH};

use levada_proto::peer::{Halt, Message, News};
use levada_proto::value::unless_slow;
use levada_proto::{Epoch, Failure, FailureKind, RunId, Value};
use levada_workflow::{BodyId, Case, Formula, OpKind, Source, check_signal, duration_of};

use crate::calls::{OpenCall, Stage};
use crate::frame::Run;
use crate::routes::Routes;
use crate::{Action, End, Engine, MAX_RECORDS, Place, Wait};

const MAX_TURNS: u32 = 1_000_000_000;

/// What an op does, once its expressions have their values.
enum Move {
    End(End),
    Call(Value),
    Wait(Wait),
    Enter(BodyId),
    FanOut(Value),
    Turn(BodyId, u32, Value),
    Try,
    Leave(End),
    Raise(Box<Failure>),
}

impl Engine {
    /// A loop is run again before each turn.
    pub(crate) fn run_op(&mut self, place: Place) {
        let Some(run) = self.runs.get_mut(&place.epoch) else { return };
        let routes = run.routes.clone();
        if !run.has_captures(&routes, &place) {
            return;
        }
        let kind = &routes.graph().op(place.op).kind;
        let turn = matches!(kind, OpKind::Loop { .. }).then(|| run.next_turn(&place)).flatten();
        let decided = match halted(run, &routes, &place, turn.as_ref().map_or(0, |turn| turn.0)) {
            Some(decided) => decided,
            None => match unless_slow(|| decide(run, &place, kind, turn)) {
                Ok(decided) => decided,
                Err(slow) => {
                    let is_first = self.ready.postpone(place);
                    return self.actions.extend(is_first.then_some(Action::Prepare(slow)));
                }
            },
        };
        if !matches!(decided, Ok(Move::Turn(..))) {
            run.finish_reading(&routes, &place);
        }
        match decided {
            Ok(Move::End(end)) => self.end_op(&routes, place, end),
            Ok(Move::Call(arguments)) if run.ticket.replays => self.recall(place, Ok(arguments)),
            Err(failure) if run.ticket.replays && matches!(kind, OpKind::Call(_)) => {
                self.recall(place, Err(failure))
            }
            Ok(Move::Call(arguments)) => {
                self.begin_call(&routes, OpenCall::new(place, arguments, Stage::Queued))
            }
            Ok(Move::Wait(wait)) => self.begin_wait(place, wait),
            Ok(Move::Enter(body)) => self.open_body(&routes, &place, body, None, Value::Null),
            Ok(Move::FanOut(items)) => self.begin_foreach(&routes, place, items),
            Ok(Move::Turn(body, turn, state)) => self.begin_turn(&routes, place, body, turn, state),
            Ok(Move::Try) => self.begin_try(&routes, place),
            Ok(Move::Leave(end)) => self.leave_body(&routes, place, end),
            Ok(Move::Raise(failure)) => self.fail_op(&routes, place, failure.into()),
            Err(failure) => self.fail_step(&routes, place, failure),
        }
    }

    /// Ends one of this node's ops.
    pub(crate) fn end_op(&mut self, routes: &Routes, place: Place, end: End) {
        let (route, epoch) = (routes.of(place.op, &place.scope), place.epoch);
        let Some(Run { ticket, .. }) = self.runs.get(&epoch) else { return };
        let plan = ticket.plan;
        for (&node, &needs_value) in &route.hearers {
            let Some(stamp) = self.links.stamp(node) else { return self.get_stuck(epoch, node) };
            let (scope, halt, cause) =
                (place.scope.clone(), end.as_ref().err().cloned(), self.ready.cause);
            let news = News::Ended { ticket: ticket.clone(), op: place.op, scope, halt, cause };
            let value = match &end {
                Ok(value) if needs_value => value.clone(),
                Err(Halt::Failed(failure)) => failure.data.clone(),
                _ => Value::Null,
            };
            self.actions.push_back(Action::Send(node, Message { stamp, news, value }));
        }
        if let Ok(value) = &end {
            let from = place.op;
            let passed =
                |&(to, pushed)| Action::Passed { plan, from, to, value: value.clone(), pushed };
            self.actions.extend(route.edges.iter().map(passed));
        }
        self.observe_end(routes, place, end);
    }

    pub(crate) fn observe_end(&mut self, routes: &Routes, place: Place, end: End) {
        let Some(run) = self.runs.get_mut(&place.epoch) else { return };
        run.record_end(routes, &place, end, &mut self.ready);
        self.forget_if_done(place.epoch);
    }

    pub(crate) fn forget_if_done(&mut self, epoch: Epoch) {
        if epoch.home != self.node()
            && self.runs.get(&epoch).is_some_and(|run| run.frame_count() == 0)
        {
            self.runs.remove(&epoch);
        }
    }
}

/// What an op inside a `try` does, if it must not run.
fn halted(
    run: &mut Run,
    routes: &Routes,
    place: &Place,
    turn: u32,
) -> Option<Result<Move, Box<Failure>>> {
    let graph = routes.graph();
    graph.guards(place.op).next()?;
    let kind = &graph.op(place.op).kind;
    // What only computes goes on, since a `finally` may read it.
    let is_pure = matches!(kind, OpKind::Compute(_) | OpKind::Finish(_));
    let heeds_alarm = !is_pure && (!run.is_catching_up() || turn >= MAX_RECORDS);
    let halt = run.slot(place.op, &place.scope).halt.take();
    if let Some(halt) = halt.or_else(|| run.alarm(place).filter(|_| heeds_alarm).map(Halt::Stopped))
    {
        let then = if matches!(kind, OpKind::Finish(_)) { Move::Leave } else { Move::End };
        return Some(Ok(then(Err(halt))));
    }
    let mut captures = routes.of(place.op, &place.scope).captures.iter();
    let lacking = captures.find(|captured| run.slot(**captured, &place.scope).halt.is_some())?;
    Some(Err(bad_expression(format!("`{}` has no value", graph.op(*lacking).label))))
}

/// `turn` is a loop's next, with its state, unless that is the first.
fn decide(
    run: &Run,
    place: &Place,
    kind: &OpKind,
    turn: Option<(u32, End)>,
) -> Result<Move, Box<Failure>> {
    let evaluate_at = |formula: &Formula, state: &Value| {
        let read = |source| match source {
            Source::Op(op) => run.value(op, &place.scope),
            Source::Index(depth) => Value::Int(place.scope[depth].into()),
            Source::State => state.clone(),
            Source::Run => run_value(run.ticket.run, run.ticket.scheduled_at),
            Source::Null => Value::Null,
        };
        formula.evaluate(&read).map_err(bad_expression)
    };
    let evaluate = |formula| evaluate_at(formula, &Value::Null);
    let unpacked = |formula| evaluate(formula)?.unpacked().cloned().map_err(bad_expression);
    let wrong = |what: &str, found: &Value| {
        bad_expression(format!("{what}, but it is {}", found.type_name()))
    };
    let holds = |what: &str, condition: Value| match condition.unpacked().map_err(bad_expression)? {
        Value::Bool(holds) => Ok(*holds),
        other => Err(wrong(&format!("`{what}` must be true or false"), other)),
    };
    let duration = |formula, what| duration_of(&unpacked(formula)?, what).map_err(bad_expression);
    match kind {
        OpKind::Start => unreachable!("a start has nothing to wait for"),
        OpKind::Compute(formula) => Ok(Move::End(Ok(evaluate(formula)?))),
        OpKind::Finish(formula) => Ok(Move::Leave(Ok(evaluate(formula)?))),
        OpKind::Fail(formula) => Err(raised(unpacked(formula)?)),
        OpKind::Raise(formula) => Failure::from_value(&evaluate(formula)?)
            .map(|failure| Move::Raise(Box::new(Failure { is_deliberate: true, ..*failure })))
            .ok_or_else(|| bad_expression("there is no `error` to raise again")),
        OpKind::Call(call) => match unpacked(&call.arguments)? {
            arguments @ Value::Map(_) => Ok(Move::Call(arguments)),
            other => Err(wrong("`with` must be a map of arguments", &other)),
        },
        OpKind::Foreach { list, .. } => match unpacked(list)? {
            items @ Value::List(_) => Ok(Move::FanOut(items)),
            other => Err(wrong("`foreach` must be a list", &other)),
        },
        OpKind::Switch(cases) => {
            for Case { when, body } in cases {
                if when.as_ref().map_or(Ok(true), |when| holds("when", evaluate(when)?))? {
                    return Ok(Move::Enter(*body));
                }
            }
            Ok(Move::End(Ok(Value::Null)))
        }
        OpKind::Loop { first, condition, body } => {
            let (turn, state) = match turn {
                None => (0, evaluate(first)?),
                Some((turn, Ok(state))) => (turn, state),
                Some((_, halt)) => return Ok(Move::End(halt)),
            };
            match holds("while", evaluate_at(condition, &state)?)? {
                false => Ok(Move::End(Ok(state))),
                true if turn < MAX_TURNS => Ok(Move::Turn(*body, turn, state)),
                true => Err(bad_expression(format!("a loop may make {MAX_TURNS} turns"))),
            }
        }
        OpKind::Try(_) => Ok(Move::Try),
        OpKind::Sleep(formula) => Ok(Move::Wait(Wait::Sleep(duration(formula, "`sleep`")?))),
        OpKind::Wait { signal, timeout } => {
            let name = match unpacked(signal)? {
                Value::Text(name) => check_signal(&name).map(|()| name).map_err(bad_expression)?,
                other => return Err(wrong("`wait` must be a signal's name", &other)),
            };
            let timeout = timeout.as_ref().map(|timeout| duration(timeout, "`timeout`"));
            Ok(Move::Wait(Wait::Signal { name, timeout: timeout.transpose()? }))
        }
        OpKind::Child { workflow, input } => {
            Ok(Move::Wait(Wait::Child { workflow: workflow.clone(), input: evaluate(input)? }))
        }
    }
}

/// What expressions see as `run`.
pub fn run_value(id: RunId, scheduled_at: Option<u64>) -> Value {
    Value::record([
        ("id", id.to_string().as_str().into()),
        ("scheduled_at", scheduled_at.map_or(Value::Null, instant)),
    ])
}

fn instant(seconds: u64) -> Value {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds))
        .to_string()
        .as_str()
        .into()
}

pub(crate) fn bad_expression(message: impl ToString) -> Box<Failure> {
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
    failure.is_deliberate = true;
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
