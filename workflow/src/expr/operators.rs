//! Arithmetic and comparison. Integers, signed or not, and floats mix freely.

use std::cmp::Ordering;

use levada_proto::value::ValueError;
use levada_proto::{Value, limits};

use super::{Budget, Error};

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

    pub fn apply(self, left: &Value, right: &Value, budget: &mut Budget) -> Result<Value, Error> {
        let mut ordered = |test: fn(Ordering) -> bool| {
            budget.spend_on_reading(left)?;
            if right.weight().stored {
                budget.spend_on_reading(right)?;
            }
            Ok::<_, Error>(compare(left, right).map(test).map(Value::Bool))
        };
        let result = match self {
            Self::Equal => Some(Value::Bool(equal(left, right, 0, budget)?)),
            Self::NotEqual => Some(Value::Bool(!equal(left, right, 0, budget)?)),
            Self::Less => ordered(Ordering::is_lt)?,
            Self::AtMost => ordered(Ordering::is_le)?,
            Self::Greater => ordered(Ordering::is_gt)?,
            Self::AtLeast => ordered(Ordering::is_ge)?,
            Self::In => contains(right, left, budget)?.map(Value::Bool),
            Self::Add if as_float(left).is_none() => concatenate(left, right, budget)?,
            _ => self.calculate(left, right)?,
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

/// Compares two values. Returns None if they have no order.
pub(super) fn compare(left: &Value, right: &Value) -> Option<Ordering> {
    // Exact even where the integer has more digits than a float holds.
    let mixed = |integer: i128, float: f64| {
        Some((integer as f64).partial_cmp(&float)?.then(integer.cmp(&(float as i128))))
    };
    match (left, right) {
        (Value::Bool(a), Value::Bool(b)) => Some(a.cmp(b)),
        (Value::Text(a), Value::Text(b)) => Some(a.cmp(b)),
        (Value::Bytes(a), Value::Bytes(b)) => Some(a.contents().ok()?.cmp(&b.contents().ok()?)),
        (Value::Float(a), Value::Float(b)) => a.partial_cmp(b),
        (_, Value::Float(b)) => mixed(left.as_integer()?, *b),
        (Value::Float(a), _) => mixed(right.as_integer()?, *a).map(Ordering::reverse),
        _ => Some(left.as_integer()?.cmp(&right.as_integer()?)),
    }
}

fn equal(left: &Value, right: &Value, depth: u32, budget: &mut Budget) -> Result<bool, Error> {
    // Documents inside documents may each be as deep as the limit.
    if depth > limits::VALUE_DEPTH {
        return Err(ValueError::TooDeep.into());
    }
    budget.spend(1)?;
    match (budget.unpack(left)?, budget.unpack(right)?) {
        (Value::Null, Value::Null) => Ok(true),
        (Value::List(a), Value::List(b)) if a.len() == b.len() => {
            for (a, b) in a.iter().zip(b.iter()) {
                if !equal(a, b, depth + 1, budget)? {
                    return Ok(false);
                }
            }
            Ok(true)
        }
        (Value::Map(a), Value::Map(b)) if a.len() == b.len() => {
            for (key, a) in a.iter() {
                budget.spend_on_bytes(key.len())?;
                if !b.get(key).map_or(Ok(false), |b| equal(a, b, depth + 1, budget))? {
                    return Ok(false);
                }
            }
            Ok(true)
        }
        (a @ (Value::Text(_) | Value::Bytes(_)), b) => {
            if a.weight().total_bytes() != b.weight().total_bytes() {
                return Ok(false);
            }
            budget.spend_on_reading(a)?;
            budget.wait_for_store(b)?;
            match (a, b) {
                (Value::Bytes(a), Value::Bytes(b)) => Ok(a.contents()? == b.contents()?),
                _ => Ok(compare(a, b) == Some(Ordering::Equal)),
            }
        }
        (a, b) => Ok(compare(a, b) == Some(Ordering::Equal)),
    }
}

fn contains(whole: &Value, wanted: &Value, budget: &mut Budget) -> Result<Option<bool>, Error> {
    match (whole, wanted) {
        (Value::Map(map), Value::Text(key)) => {
            budget.spend_on_reading(wanted)?;
            Ok(Some(map.contains_key(key)))
        }
        (Value::List(items), _) => {
            for item in items.iter() {
                if equal(item, wanted, 0, budget)? {
                    return Ok(Some(true));
                }
            }
            Ok(Some(false))
        }
        _ => Ok(None),
    }
}

fn concatenate(left: &Value, right: &Value, budget: &mut Budget) -> Result<Option<Value>, Error> {
    Ok(Some(match (left, right) {
        (Value::Text(a), Value::Text(b)) => {
            budget.spend_on_bytes(a.len() + b.len())?;
            Value::Text([&**a, b].concat().into())
        }
        (Value::Bytes(a), Value::Bytes(b)) => {
            budget.spend_on_bytes(a.len() + b.len())?;
            [left, right].into_iter().try_for_each(|side| budget.wait_for_store(side))?;
            Value::Bytes([a.contents()?, b.contents()?].concat().into())
        }
        (Value::List(a), Value::List(b)) => {
            budget.spend(a.len() + b.len())?;
            Value::list([&a[..], b].concat())
        }
        _ => return Ok(None),
    }))
}
