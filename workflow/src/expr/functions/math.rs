//! The functions whose names begin with `math.`.

use std::cmp::Ordering;

use levada_proto::Value::{self, Bool, Float, Int};

use super::Outcome;
use crate::expr::comparison::compare;
use crate::expr::operand::Operand::{self, Plain};
use crate::expr::operators::{as_float, float, integer};
use crate::expr::{Budget, Error};

/// Calls the function with this name after `math.`.
pub(super) fn call(name: &str, arguments: &[Operand], budget: &mut Budget) -> Outcome {
    Ok(match (name, arguments) {
        ("least" | "greatest", [list]) if let Some(items) = list.items() => {
            if items.len() == 0 {
                return Err(format!("`math.{name}` does not work on an empty list").into());
            }
            budget.spend(items.len())?;
            extreme(name, &budget.open_all(items)?)
        }
        ("least" | "greatest", _) => extreme(name, arguments),
        (_, [Plain(number)]) => of_number(name, number)?.map(Plain),
        (_, [Plain(a), Plain(b)]) if let Some((a, b)) = a.as_integer().zip(b.as_integer()) => {
            of_bits(name, a, b)?.map(Plain)
        }
        _ => None,
    })
}

/// Returns the least or the greatest of some numbers, timestamps or durations.
fn extreme(name: &str, items: &[Operand]) -> Option<Operand> {
    let is_quantity = |item: &Operand| item.as_value().is_none_or(|it| as_float(it).is_some());
    if !items.iter().all(|item| is_quantity(item) && compare(item, &items[0]).is_some()) {
        return None;
    }
    let order = |a: &&Operand, b: &&Operand| compare(a, b).unwrap_or(Ordering::Equal);
    if name == "least" { items.iter().min_by(order) } else { items.iter().max_by(order) }.cloned()
}

fn of_number(name: &str, value: &Value) -> Result<Option<Value>, Error> {
    let Some(number) = as_float(value) else { return Ok(None) };
    Ok(Some(match (name, value.as_integer()) {
        // No value holds a float that is not finite.
        ("isFinite", _) => Bool(true),
        ("isInf" | "isNaN", _) => Bool(false),
        ("sqrt", _) => float(number.sqrt())?,
        ("abs", Some(whole)) => integer(whole.abs())?,
        ("sign", Some(whole)) => integer(whole.signum())?,
        ("bitNot", Some(whole)) => with_signedness_of(whole, !(whole as u64))?,
        ("ceil" | "floor" | "round" | "trunc", Some(_)) => value.clone(),
        ("abs", None) => Float(number.abs()),
        ("sign", None) => Float(if number == 0.0 { 0.0 } else { number.signum() }),
        ("ceil", None) => Float(number.ceil()),
        ("floor", None) => Float(number.floor()),
        ("round", None) => Float(number.round()),
        ("trunc", None) => Float(number.trunc()),
        _ => return Ok(None),
    }))
}

fn of_bits(name: &str, a: i128, b: i128) -> Result<Option<Value>, Error> {
    let shifted = |shift: fn(u64, u32) -> u64| match b {
        ..0 => Err("a shift needs 0 or more bits".into()),
        _ => with_signedness_of(a, shift(a as u64, b.min(64) as u32)),
    };
    Ok(Some(match name {
        "bitAnd" => integer(a & b)?,
        "bitOr" => integer(a | b)?,
        "bitXor" => integer(a ^ b)?,
        "bitShiftLeft" => shifted(u64::unbounded_shl)?,
        "bitShiftRight" => shifted(u64::unbounded_shr)?,
        _ => return Ok(None),
    }))
}

/// Reads 64 bits as a signed integer, unless `original` is too large to be one.
fn with_signedness_of(original: i128, bits: u64) -> Result<Value, Error> {
    if original > i64::MAX.into() { integer(bits.into()) } else { Ok(Int(bits as i64)) }
}
