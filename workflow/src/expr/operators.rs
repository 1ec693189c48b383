//! The operators with two sides. Integers, signed or not, and floats mix freely.

use std::cmp::Ordering;

use levada_proto::Value;

use super::comparison::{any_equal, compare, equal};
use super::operand::Operand::{self, Duration, Plain, Timestamp};
use super::{Budget, Error, time};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Equal,
    NotEqual,
    Less,
    AtMost,
    Greater,
    AtLeast,
    In,
}

const SYMBOLS: [(&str, Operator); 12] = [
    ("+", Operator::Add),
    ("-", Operator::Subtract),
    ("*", Operator::Multiply),
    ("/", Operator::Divide),
    ("%", Operator::Remainder),
    ("==", Operator::Equal),
    ("!=", Operator::NotEqual),
    ("<", Operator::Less),
    ("<=", Operator::AtMost),
    (">", Operator::Greater),
    (">=", Operator::AtLeast),
    ("in", Operator::In),
];

impl Operator {
    /// Finds an operator by its name in CEL's syntax tree, such as `_+_` or `@in`.
    pub fn named(name: &str) -> Option<Self> {
        let symbol = name.trim_matches(['_', '@']);
        SYMBOLS.iter().find(|entry| entry.0 == symbol).map(|entry| entry.1)
    }

    /// Applies it. The sides must be unpacked.
    pub fn apply(
        self,
        left: &Operand,
        right: &Operand,
        budget: &mut Budget,
    ) -> Result<Operand, Error> {
        let boolean = |flag| Plain(Value::Bool(flag));
        let mut ordered = |test: fn(Ordering) -> bool| {
            if let (Plain(left), Plain(right)) = (left, right) {
                budget.spend_on_reading(left)?;
                if right.weight().stored {
                    budget.spend_on_reading(right)?;
                }
            }
            Ok::<_, Error>(compare(left, right).map(test).map(boolean))
        };
        let result = match (self, left, right) {
            (Self::Equal, ..) => Some(boolean(equal(left, right, budget)?)),
            (Self::NotEqual, ..) => Some(boolean(!equal(left, right, budget)?)),
            (Self::Less, ..) => ordered(Ordering::is_lt)?,
            (Self::AtMost, ..) => ordered(Ordering::is_le)?,
            (Self::Greater, ..) => ordered(Ordering::is_gt)?,
            (Self::AtLeast, ..) => ordered(Ordering::is_ge)?,
            (Self::In, ..) => contains(right, left, budget)?.map(boolean),
            (_, Plain(a), Plain(b)) if as_float(a).is_some() => self.calculate(a, b)?.map(Plain),
            (Self::Add, ..) => add(left, right, budget)?,
            (Self::Subtract, ..) => subtract(left, right, budget)?,
            _ => None,
        };
        result.ok_or_else(|| {
            let symbol = SYMBOLS.iter().find(|entry| entry.1 == self).map_or("", |entry| entry.0);
            let (left, right) = (left.type_name(), right.type_name());
            Error(format!("`{symbol}` does not work on {left} and {right}"))
        })
    }

    fn calculate(self, left: &Value, right: &Value) -> Result<Option<Value>, Error> {
        let (Some(a), Some(b)) = (as_float(left), as_float(right)) else { return Ok(None) };
        if b == 0.0 && matches!(self, Self::Divide | Self::Remainder) {
            return Err("division by zero".into());
        }
        if let (Some(a), Some(b)) = (left.as_integer(), right.as_integer()) {
            let exact = match self {
                Self::Add => a + b,
                Self::Subtract => a - b,
                Self::Multiply => a.saturating_mul(b),
                Self::Divide => a / b,
                _ => a % b,
            };
            return integer(exact).map(Some);
        }
        let rounded = match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
            _ => a % b,
        };
        float(rounded).map(Some)
    }
}

pub(super) fn integer(number: i128) -> Result<Value, Error> {
    Value::integer(number).ok_or_else(|| "the result does not fit in 64 bits".into())
}

pub(super) fn float(number: f64) -> Result<Value, Error> {
    if number.is_finite() {
        Ok(Value::Float(number))
    } else {
        Err("the result is not finite".into())
    }
}

pub(super) fn as_float(value: &Value) -> Option<f64> {
    match value {
        Value::Float(number) => Some(*number),
        other => other.as_integer().map(|number| number as f64),
    }
}

fn contains(whole: &Operand, wanted: &Operand, budget: &mut Budget) -> Result<Option<bool>, Error> {
    match (whole.as_value(), wanted) {
        (Some(Value::Map(map)), Plain(text @ Value::Text(key))) => {
            budget.spend_on_reading(text)?;
            Ok(Some(map.contains_key(key)))
        }
        _ => whole.items().map(|items| any_equal(items.iter(), wanted, budget)).transpose(),
    }
}

/// Adds anything but numbers.
fn add(left: &Operand, right: &Operand, budget: &mut Budget) -> Result<Option<Operand>, Error> {
    Ok(Some(match (left, right) {
        (Plain(Value::Text(a)), Plain(Value::Text(b))) => {
            budget.spend_on_bytes(a.len() + b.len())?;
            Value::Text([&**a, b].concat().into()).into()
        }
        (Plain(left @ Value::Bytes(a)), Plain(right @ Value::Bytes(b))) => {
            budget.spend_on_bytes(a.len() + b.len())?;
            [left, right].into_iter().try_for_each(|side| budget.wait_for_store(side))?;
            Value::Bytes([a.contents()?, b.contents()?].concat().into()).into()
        }
        (Timestamp(start, _), Duration(length, _)) | (Duration(length, _), Timestamp(start, _)) => {
            time::timestamp(*start, *length, budget)?
        }
        (Duration(a, _), Duration(b, _)) => time::duration(a.checked_add(*b), budget)?,
        _ if let Some((a, b)) = left.items().zip(right.items()) => {
            budget.spend(a.len() + b.len())?;
            Operand::list(a.iter().chain(b.iter()))?
        }
        _ => return Ok(None),
    }))
}

/// Subtracts anything but numbers.
fn subtract(
    left: &Operand,
    right: &Operand,
    budget: &mut Budget,
) -> Result<Option<Operand>, Error> {
    Ok(Some(match (left, right) {
        (Timestamp(end, _), Duration(length, _)) => time::timestamp(*end, -*length, budget)?,
        (Timestamp(end, _), Timestamp(start, _)) => {
            time::duration(Some(end.duration_since(*start)), budget)?
        }
        (Duration(a, _), Duration(b, _)) => time::duration(a.checked_sub(*b), budget)?,
        _ => return Ok(None),
    }))
}
