//! Evaluates an op's expressions, and says what the op then does. Any thread can do this.

use std::time::{Duration, UNIX_EPOCH};

use levada_proto::{Failure, FailureKind, OpId, RunId, Scope, Value};
use levada_workflow::{
    BodyId, Case, Formula, OpKind, Source, TimeSlice, check_signal, duration_of,
};

use crate::types::{OpEnd, Wait};

const MAX_ITERATIONS: u32 = 1_000_000_000;

/// What an op does, once its expressions have their values.
pub(crate) enum Move {
    /// End the op.
    End(OpEnd),
    /// Call the op's function with these arguments.
    Call(Value),
    Wait(Wait),
    /// Open the chosen case of a `switch`.
    Enter(BodyId),
    /// Begin a `foreach` over these items.
    FanOut(Value),
    /// Open a loop's body, with the iteration's number and state.
    Iterate(BodyId, u32, Value),
    Try,
    /// End the body whose `Finish` this op is.
    Leave(OpEnd),
    Raise(Box<Failure>),
}

pub(crate) type Decision = Result<Move, Box<Failure>>;

/// What an op's expressions read, besides the values of other ops.
pub(crate) struct Surroundings {
    pub run: RunId,
    pub scheduled_at: Option<u64>,
    pub scope: Scope,
    /// The number and state of a loop's next iteration. None before the first.
    pub iteration: Option<(u32, OpEnd)>,
}

pub(crate) fn decide(
    kind: &OpKind,
    Surroundings { run, scheduled_at, scope, iteration }: &Surroundings,
    value_of: &dyn Fn(OpId) -> Value,
    slice: &TimeSlice,
) -> Decision {
    let evaluate_at = |formula: &Formula, state: &Value| {
        let read = |source| match source {
            Source::Op(op) => value_of(op),
            Source::Index(depth) => Value::Int(scope[depth].into()),
            Source::State => state.clone(),
            Source::Run => run_value(*run, *scheduled_at),
            Source::Null => Value::Null,
        };
        formula.evaluate_within(&read, slice).map_err(bad_expression)
    };
    let unpack = |value: Value| {
        slice.pay_to_unpack(&value).map_err(bad_expression)?;
        value.unpacked().cloned().map_err(bad_expression)
    };
    let evaluate = |formula| evaluate_at(formula, &Value::Null);
    let unpacked = |formula| unpack(evaluate(formula)?);
    let whole = |formula| {
        let value = evaluate(formula)?;
        slice.pay_to_read(&value).map(|()| value).map_err(bad_expression)
    };
    let wrong = |what: &str, found: &Value| {
        bad_expression(format!("{what}, but it is {}", found.type_name()))
    };
    let holds = |what: &str, condition: Value| match unpack(condition)? {
        Value::Bool(holds) => Ok(holds),
        other => Err(wrong(&format!("`{what}` must be true or false"), &other)),
    };
    let duration = |formula, what| duration_of(&unpacked(formula)?, what).map_err(bad_expression);
    match kind {
        OpKind::Start => unreachable!("a start has nothing to wait for"),
        OpKind::Compute(formula) => Ok(Move::End(Ok(evaluate(formula)?))),
        OpKind::Finish(formula) => Ok(Move::Leave(Ok(evaluate(formula)?))),
        OpKind::Fail(formula) => Err(raised(unpack(whole(formula)?)?)),
        OpKind::Raise(formula) => Failure::from_value(&whole(formula)?)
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
            let (iteration, state) = match iteration.clone() {
                None => (0, evaluate(first)?),
                Some((iteration, Ok(state))) => (iteration, state),
                Some((_, failure_token)) => return Ok(Move::End(failure_token)),
            };
            match holds("while", evaluate_at(condition, &state)?)? {
                false => Ok(Move::End(Ok(state))),
                true if iteration < MAX_ITERATIONS => Ok(Move::Iterate(*body, iteration, state)),
                true => Err(bad_expression(format!("a loop may make {MAX_ITERATIONS} iterations"))),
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

/// Returns the value that expressions see as `run`.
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

/// Builds the failure that a `fail` step raises, from a message or a map of `type`, `message` and
/// `data`.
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
    failure.shorten();
    failure
}
