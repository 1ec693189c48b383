//! The functions that expressions may call. A method's receiver is its first argument.

mod calendar;
mod conversions;
mod format;
mod lists;
mod math;
mod strings;

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use cel::common::ast::operators::{LOGICAL_NOT, NEGATE};
pub(super) use conversions::{TYPE_NAMES, as_text, is_zero};
use levada_proto::Value::{self, Bool, Bytes, Float, Int, Map, Text};
pub(super) use lists::sort_by_keys;

use super::operand::Operand::{self, Duration, Plain, Timestamp};
use super::operators::integer;
use super::patterns::Patterns;
use super::{Budget, Error, TimeSlice, time};

/// A function's result, or `None` if it does not work on arguments of those types.
type Outcome = Result<Option<Operand>, Error>;

#[derive(Debug)]
pub(super) struct Function {
    name: &'static str,
    pub arguments: RangeInclusive<usize>,
    pub usage: &'static str,
}

const fn function(
    name: &'static str,
    arguments: RangeInclusive<usize>,
    usage: &'static str,
) -> Function {
    Function { name, arguments, usage }
}

static FUNCTIONS: &[Function] = &[
    function(LOGICAL_NOT, 1..=1, "!boolean"),
    function(NEGATE, 1..=1, "-number"),
    function("size", 1..=1, "size(string, bytes, list or map)"),
    function("int", 1..=1, "int(number, string or timestamp)"),
    function("uint", 1..=1, "uint(number or string)"),
    function("double", 1..=1, "double(number or string)"),
    function("string", 1..=1, "string(value)"),
    function("bytes", 1..=1, "bytes(string)"),
    function("bool", 1..=1, "bool(string)"),
    function("timestamp", 1..=1, "timestamp(string or seconds)"),
    function("duration", 1..=1, "duration(string or seconds)"),
    function("type", 1..=1, "type(value)"),
    function("contains", 2..=2, "string.contains(string)"),
    function("startsWith", 2..=2, "string.startsWith(string)"),
    function("endsWith", 2..=2, "string.endsWith(string)"),
    function("matches", 2..=2, "string.matches(pattern)"),
    function("lowerAscii", 1..=1, "string.lowerAscii()"),
    function("upperAscii", 1..=1, "string.upperAscii()"),
    function("trim", 1..=1, "string.trim()"),
    function("charAt", 2..=2, "string.charAt(index)"),
    function("indexOf", 2..=3, "string.indexOf(string)"),
    function("lastIndexOf", 2..=3, "string.lastIndexOf(string)"),
    function("substring", 2..=3, "string.substring(start, end)"),
    function("replace", 3..=4, "string.replace(old, new)"),
    function("split", 2..=3, "string.split(separator)"),
    function("format", 2..=2, "string.format(list)"),
    function("strings.quote", 1..=1, "strings.quote(string)"),
    function("reverse", 1..=1, "reverse(string or list)"),
    function("join", 1..=2, "strings.join(separator)"),
    function("flatten", 1..=2, "list.flatten()"),
    function("slice", 3..=3, "list.slice(start, end)"),
    function("sort", 1..=1, "list.sort()"),
    function("distinct", 1..=1, "list.distinct()"),
    function("lists.range", 1..=1, "lists.range(count)"),
    function("sets.contains", 2..=2, "sets.contains(list, list)"),
    function("sets.equivalent", 2..=2, "sets.equivalent(list, list)"),
    function("sets.intersects", 2..=2, "sets.intersects(list, list)"),
    function("math.least", 1..=usize::MAX, "math.least(numbers)"),
    function("math.greatest", 1..=usize::MAX, "math.greatest(numbers)"),
    function("math.abs", 1..=1, "math.abs(number)"),
    function("math.sign", 1..=1, "math.sign(number)"),
    function("math.ceil", 1..=1, "math.ceil(number)"),
    function("math.floor", 1..=1, "math.floor(number)"),
    function("math.round", 1..=1, "math.round(number)"),
    function("math.trunc", 1..=1, "math.trunc(number)"),
    function("math.sqrt", 1..=1, "math.sqrt(number)"),
    function("math.isFinite", 1..=1, "math.isFinite(number)"),
    function("math.isInf", 1..=1, "math.isInf(number)"),
    function("math.isNaN", 1..=1, "math.isNaN(number)"),
    function("math.bitAnd", 2..=2, "math.bitAnd(integer, integer)"),
    function("math.bitOr", 2..=2, "math.bitOr(integer, integer)"),
    function("math.bitXor", 2..=2, "math.bitXor(integer, integer)"),
    function("math.bitNot", 1..=1, "math.bitNot(integer)"),
    function("math.bitShiftLeft", 2..=2, "math.bitShiftLeft(integer, bits)"),
    function("math.bitShiftRight", 2..=2, "math.bitShiftRight(integer, bits)"),
    function("getFullYear", 1..=2, "timestamp.getFullYear()"),
    function("getMonth", 1..=2, "timestamp.getMonth()"),
    function("getDate", 1..=2, "timestamp.getDate()"),
    function("getDayOfMonth", 1..=2, "timestamp.getDayOfMonth()"),
    function("getDayOfWeek", 1..=2, "timestamp.getDayOfWeek()"),
    function("getDayOfYear", 1..=2, "timestamp.getDayOfYear()"),
    function("getHours", 1..=2, "timestamp.getHours()"),
    function("getMinutes", 1..=2, "timestamp.getMinutes()"),
    function("getSeconds", 1..=2, "timestamp.getSeconds()"),
    function("getMilliseconds", 1..=2, "timestamp.getMilliseconds()"),
];

pub(super) fn named(name: &str) -> Option<&'static Function> {
    FUNCTIONS.iter().find(|function| function.name == name)
}

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    FUNCTIONS.iter().map(|function| function.name).filter(|name| !name.ends_with('_'))
}

impl Function {
    /// Calls it. The arguments must be unpacked.
    pub fn call(
        &self,
        arguments: &[Operand],
        budget: &mut Budget,
        patterns: &mut Patterns,
    ) -> Result<Operand, Error> {
        for argument in arguments {
            if let Plain(text @ Text(_)) = argument {
                budget.spend_on_reading(text)?;
            }
        }
        let name = self.name;
        let result = match arguments {
            [Plain(Text(text)), Plain(Text(pattern))] if name == "matches" => {
                budget.spend(text.len() / 4)?;
                Some(Bool(patterns.matches(text, pattern, budget)?).into())
            }
            [Plain(Text(text)), list] if let ("format", Some(items)) = (name, list.items()) => {
                Some(Text(format::format(text, items, budget)?.into()).into())
            }
            _ if let Some(name) = name.strip_prefix("math.") => {
                math::call(name, arguments, budget)?
            }
            [only] if let Some(result) = conversions::call(name, only, budget)? => Some(result),
            [Plain(Text(text)), rest @ ..] => strings::call(name, text, rest, budget)?,
            [list, rest @ ..] if let Some(items) = list.items() => {
                lists::call(name, items, rest, budget)?
            }
            [Timestamp(utc, _), rest @ ..] => calendar::of_timestamp(name, *utc, rest, budget)?,
            [Duration(length, _)] if name == NEGATE => {
                Some(time::duration(length.checked_neg(), budget)?)
            }
            [Duration(length, _)] => calendar::of_duration(name, *length),
            [only] if let Some(value) = only.as_value() => on_others(name, value, budget)?,
            _ => None,
        };
        result.ok_or_else(|| {
            let types: Vec<_> = arguments.iter().map(Operand::type_name).collect();
            Error(format!("`{}` does not work on {}", self.usage, types.join(" and ")))
        })
    }

    /// Checks a string that is written out as the last of `count` arguments, so that a wrong one is
    /// found before any run.
    pub fn check_literal(&self, text: &Arc<str>, count: usize) -> Result<(), Error> {
        let slice = TimeSlice::unlimited();
        let budget = &mut Budget::new(&slice);
        match self.name {
            "matches" => Patterns::default().matches("", text, budget).map(drop),
            "timestamp" => time::parse_timestamp(text, budget).map(drop),
            "duration" => time::parse_duration(text, budget).map(drop),
            name if name.starts_with("get") && count == 2 => time::zone(text).map(drop),
            _ => Ok(()),
        }
    }
}

fn on_others(name: &str, value: &Value, budget: &mut Budget) -> Outcome {
    Ok(Some(Plain(match (name, value) {
        (LOGICAL_NOT, Bool(flag)) => Bool(!flag),
        (NEGATE, Float(number)) => Float(-number),
        (NEGATE, _) if let Some(number) = value.as_integer() => integer(-number)?,
        ("size", Bytes(bytes)) => Int(bytes.len() as i64),
        ("size", Map(map)) => Int(map.len() as i64),
        ("lists.range", Int(count @ 0..)) => {
            budget.spend(*count as usize)?;
            Value::list((0..*count).map(Int).collect())
        }
        _ => return Ok(None),
    })))
}

fn checked_range(start: i64, end: i64, length: usize) -> Result<Range<usize>, Error> {
    if 0 <= start && start <= end && end as usize <= length {
        return Ok(start as usize..end as usize);
    }
    Err(format!("{start} to {end} is out of range: the size is {length}").into())
}
