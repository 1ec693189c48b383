//! Order and equality. Integers, signed or not, and floats mix freely.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use levada_proto::Value;

use super::operand::Operand::{self, Duration, Plain, Timestamp};
use super::{Budget, Error, check_depth};

/// Compares two unpacked operands. Returns None if they have no order.
pub(super) fn compare(left: &Operand, right: &Operand) -> Option<Ordering> {
    match (left, right) {
        (Plain(a), Plain(b)) => compare_values(a, b),
        (Timestamp(a, _), Timestamp(b, _)) => Some(a.cmp(b)),
        (Duration(a, _), Duration(b, _)) => Some(a.cmp(b)),
        _ => None,
    }
}

fn compare_values(left: &Value, right: &Value) -> Option<Ordering> {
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

pub(super) fn equal(left: &Operand, right: &Operand, budget: &mut Budget) -> Result<bool, Error> {
    equal_at(left, right, 0, budget)
}

fn equal_at(
    left: &Operand,
    right: &Operand,
    depth: u32,
    budget: &mut Budget,
) -> Result<bool, Error> {
    if let (Plain(a), Plain(b)) = (left, right) {
        return equal_values(a, b, depth, budget);
    }
    budget.spend(1)?;
    let (left, right) = (budget.open(left.clone())?, budget.open(right.clone())?);
    let pairs: Box<dyn Iterator<Item = (Operand, Option<Operand>)>> = match (&left, &right) {
        // The text may be this very time, from another step. To call them unequal would mislead.
        (time @ (Timestamp(..) | Duration(..)), Plain(Value::Text(_)))
        | (Plain(Value::Text(_)), time @ (Timestamp(..) | Duration(..))) => {
            let function = if matches!(time, Timestamp(..)) { "timestamp" } else { "duration" };
            return Err(format!(
                "cannot compare a {function} with a string; convert that with `{function}`"
            )
            .into());
        }
        _ => match (left.as_value(), right.as_value()) {
            (Some(Value::List(a)), Some(Value::List(b))) if a.len() == b.len() => {
                let pair = |at| (left.child(at, &a[at]), Some(right.child(at, &b[at])));
                Box::new((0..a.len()).map(pair))
            }
            (Some(Value::Map(a)), Some(Value::Map(b))) if a.len() == b.len() => {
                budget.spend_on_bytes(a.keys().map(|key| key.len() + 32).sum())?;
                Box::new(left.entries().into_iter().flatten().map(|(key, a)| (a, right.field(key))))
            }
            _ => return Ok(compare(&left, &right) == Some(Ordering::Equal)),
        },
    };
    for (a, b) in pairs {
        if !b.map_or(Ok(false), |b| equal_at(&a, &b, depth + 1, budget))? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn equal_values(
    left: &Value,
    right: &Value,
    depth: u32,
    budget: &mut Budget,
) -> Result<bool, Error> {
    check_depth(depth)?;
    budget.spend(1)?;
    match (budget.unpack(left)?, budget.unpack(right)?) {
        (Value::Null, Value::Null) => Ok(true),
        (Value::List(a), Value::List(b)) if a.len() == b.len() => {
            for (a, b) in a.iter().zip(b.iter()) {
                if !equal_values(a, b, depth + 1, budget)? {
                    return Ok(false);
                }
            }
            Ok(true)
        }
        (Value::Map(a), Value::Map(b)) if a.len() == b.len() => {
            for (key, a) in a.iter() {
                budget.spend_on_bytes(key.len())?;
                if !b.get(key).map_or(Ok(false), |b| equal_values(a, b, depth + 1, budget))? {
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
                _ => Ok(compare_values(a, b) == Some(Ordering::Equal)),
            }
        }
        (a, b) => Ok(compare_values(a, b) == Some(Ordering::Equal)),
    }
}

/// A set of operands, by [`equal`]. It takes linear time to fill.
#[derive(Default)]
pub(super) struct Set(HashMap<u64, Vec<Operand>>);

impl Set {
    /// The cost of looking up or adding a member, apart from hashing it.
    const UNITS: usize = 3;

    /// Adds an item. Returns false if an equal one was there already.
    pub fn insert(&mut self, item: &Operand, budget: &mut Budget) -> Result<bool, Error> {
        budget.spend(Self::UNITS)?;
        let alike = self.0.entry(hash(item, 0, budget)?).or_insert_with(|| Vec::with_capacity(1));
        let is_new = !any_equal(alike.iter().cloned(), item, budget)?;
        alike.extend(is_new.then(|| item.clone()));
        Ok(is_new)
    }

    pub fn contains(&self, item: &Operand, budget: &mut Budget) -> Result<bool, Error> {
        budget.spend(Self::UNITS)?;
        let alike = self.0.get(&hash(item, 0, budget)?);
        any_equal(alike.into_iter().flatten().cloned(), item, budget)
    }
}

pub(super) fn any_equal(
    items: impl Iterator<Item = Operand>,
    wanted: &Operand,
    budget: &mut Budget,
) -> Result<bool, Error> {
    for item in items {
        if equal(&item, wanted, budget)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns a hash that equal operands share. It has no random key, since collisions cost units and
/// every node must count the same.
fn hash(operand: &Operand, depth: u32, budget: &mut Budget) -> Result<u64, Error> {
    fn hash_of(item: impl Hash) -> u64 {
        let mut hasher = DefaultHasher::new();
        item.hash(&mut hasher);
        hasher.finish()
    }
    check_depth(depth)?;
    budget.spend(1)?;
    let operand = budget.open(operand.clone())?;
    if let Some(items) = operand.items() {
        return items
            .iter()
            .try_fold(1, |sum, item| Ok(hash_of((sum, hash(&item, depth + 1, budget)?))));
    }
    if let Some(mut entries) = operand.entries() {
        // The order of keys does not matter to equality.
        return entries.try_fold(2, |sum: u64, (key, value)| {
            budget.spend_on_bytes(key.len())?;
            Ok(sum.wrapping_add(hash_of((key, hash(&value, depth + 1, budget)?))))
        });
    }
    // A timestamp shares the hash of its text, so that `equal` gets to refuse the pair.
    let value = operand.into_value();
    budget.spend_on_reading(&value)?;
    Ok(match value {
        Value::Text(text) => hash_of(text),
        Value::Bytes(bytes) => hash_of(bytes.contents()?),
        Value::Bool(flag) => hash_of(flag),
        Value::Float(number) if number.fract() == 0.0 && number.abs() < 1e20 => {
            hash_of(Some(number as i128))
        }
        Value::Float(number) => hash_of(number.to_bits()),
        other => hash_of(other.as_integer()),
    })
}
