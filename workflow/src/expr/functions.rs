//! The functions that expressions may call. A method's receiver is its first argument.

use std::cmp::Ordering;
use std::ops::RangeInclusive;
use std::sync::Arc;

use cel::common::ast::operators::{LOGICAL_NOT, NEGATE};
use levada_proto::Value::{self, Bool, Bytes, Float, Int, List, Map, Text};

use super::operators::{as_float, compare, float, integer};
use super::patterns::Patterns;
use super::{Budget, Error, quoted};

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
    function("int", 1..=1, "int(number or string)"),
    function("uint", 1..=1, "uint(number or string)"),
    function("double", 1..=1, "double(number or string)"),
    function("string", 1..=1, "string(value)"),
    function("bytes", 1..=1, "bytes(string)"),
    function("bool", 1..=1, "bool(string)"),
    function("contains", 2..=2, "string.contains(string)"),
    function("startsWith", 2..=2, "string.startsWith(string)"),
    function("endsWith", 2..=2, "string.endsWith(string)"),
    function("matches", 2..=2, "string.matches(pattern)"),
    function("lowerAscii", 1..=1, "string.lowerAscii()"),
    function("upperAscii", 1..=1, "string.upperAscii()"),
    function("trim", 1..=1, "string.trim()"),
    function("indexOf", 2..=2, "string.indexOf(string)"),
    function("substring", 2..=3, "string.substring(start, end)"),
    function("replace", 3..=3, "string.replace(old, new)"),
    function("split", 2..=2, "string.split(separator)"),
    function("join", 1..=2, "strings.join(separator)"),
    function("flatten", 1..=1, "list.flatten()"),
    function("slice", 3..=3, "list.slice(start, end)"),
    function("sort", 1..=1, "list.sort()"),
    function("lists.range", 1..=1, "lists.range(count)"),
    function("math.least", 1..=usize::MAX, "math.least(numbers)"),
    function("math.greatest", 1..=usize::MAX, "math.greatest(numbers)"),
];

pub(super) fn named(name: &str) -> Option<&'static Function> {
    FUNCTIONS.iter().find(|function| function.name == name)
}

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    FUNCTIONS.iter().map(|function| function.name).filter(|name| !name.ends_with('_'))
}

impl Function {
    pub fn call(
        &self,
        arguments: &[Value],
        budget: &mut Budget,
        patterns: &mut Patterns,
    ) -> Result<Value, Error> {
        for text in arguments.iter().filter(|argument| matches!(argument, Text(_))) {
            budget.spend_on_reading(text)?;
        }
        let result = match arguments {
            [Text(text), Text(pattern)] if self.name == "matches" => {
                budget.spend(text.len() / 4)?;
                Some(Bool(patterns.matches(text, pattern, budget)?))
            }
            [only] if let Some(value) = convert(self.name, only, budget)? => Some(value),
            [Text(text), rest @ ..] => on_text(self.name, text, rest, budget)?,
            [List(items), rest @ ..] => on_list(self.name, items, rest, budget)?,
            _ => on_others(self.name, arguments, budget)?,
        };
        result.ok_or_else(|| {
            let types: Vec<_> = arguments.iter().map(Value::type_name).collect();
            Error(format!("`{}` does not work on {}", self.usage, types.join(" and ")))
        })
    }
}

fn convert(name: &str, value: &Value, budget: &mut Budget) -> Result<Option<Value>, Error> {
    let unreadable = |text: &str| Error(format!("`{name}` cannot read {}", quoted(text)));
    Ok(Some(match (name, value) {
        ("int" | "uint", _) => {
            let number = match value {
                Float(number) => *number as i128,
                Text(text) => text.parse().map_err(|_| unreadable(text))?,
                _ if let Some(number) = value.as_integer() => number,
                _ => return Ok(None),
            };
            if name == "uint" && number < 0 {
                return Err("`uint` needs a number that is not negative".into());
            }
            integer(number)?
        }
        ("double", Text(text)) => float(text.parse().map_err(|_| unreadable(text))?)?,
        ("double", _) => return Ok(as_float(value).map(Float)),
        ("bool", Text(text)) => Bool(text.to_lowercase().parse().map_err(|_| unreadable(text))?),
        ("bool", Bool(_)) | ("bytes", Bytes(_)) => value.clone(),
        ("string", Bytes(bytes)) => {
            budget.spend_on_reading(value)?;
            str::from_utf8(&bytes.contents()?).map_err(|_| "the bytes are not UTF-8 text")?.into()
        }
        ("string", _) => Text(as_text(value, budget)?),
        _ => return Ok(None),
    }))
}

/// Returns a string as it is, and anything else as JSON.
pub(super) fn as_text(value: &Value, budget: &mut Budget) -> Result<Arc<str>, Error> {
    let weight = value.weight();
    // Writing JSON is slower than copying.
    let effort = if matches!(value, Text(_)) { 1 } else { 8 };
    budget.spend_on_bytes(weight.text_bytes as usize * effort)?;
    match value {
        Text(text) => Ok(text.clone()),
        _ if weight.blobs > 0 => {
            Err("bytes cannot be put into text; decode them with `string`".into())
        }
        _ => {
            budget.wait_for_store(value)?;
            Ok(value.to_json()?.text.into())
        }
    }
}

fn on_text(
    name: &str,
    text: &str,
    rest: &[Value],
    budget: &mut Budget,
) -> Result<Option<Value>, Error> {
    let length = |text: &str| text.chars().count();
    Ok(Some(match (name, rest) {
        ("size", []) => Int(length(text) as i64),
        ("bytes", []) => Bytes(text.as_bytes().to_vec().into()),
        ("contains", [Text(part)]) => Bool(text.contains(&**part)),
        ("startsWith", [Text(part)]) => Bool(text.starts_with(&**part)),
        ("endsWith", [Text(part)]) => Bool(text.ends_with(&**part)),
        ("lowerAscii", []) => Text(text.to_ascii_lowercase().into()),
        ("upperAscii", []) => Text(text.to_ascii_uppercase().into()),
        ("trim", []) => text.trim().into(),
        ("indexOf", [Text(part)]) => {
            Int(text.find(&**part).map_or(-1, |at| length(&text[..at]) as i64))
        }
        ("substring", [Int(start)] | [Int(start), Int(_)]) => {
            let end = if let [_, Int(end)] = rest { *end } else { length(text) as i64 };
            let range = checked_range(*start, end, length(text))?;
            Text(text.chars().skip(range.start).take(range.len()).collect::<String>().into())
        }
        ("replace", [Text(old), Text(new)]) => {
            text.matches(&**old).try_for_each(|_| budget.spend(1 + new.len().div_ceil(32)))?;
            Text(text.replace(&**old, new).into())
        }
        ("split", [Text(separator)]) => {
            text.matches(&**separator).try_for_each(|_| budget.spend(2))?;
            let pieces = text.split(&**separator);
            // Rust finds the empty string at both ends too; CEL does not.
            let pieces = pieces.filter(|piece| !(separator.is_empty() && piece.is_empty()));
            Value::list(pieces.map(Value::from).collect())
        }
        _ => return Ok(None),
    }))
}

fn on_list(
    name: &str,
    items: &[Value],
    rest: &[Value],
    budget: &mut Budget,
) -> Result<Option<Value>, Error> {
    match (name, rest) {
        ("size", []) => return Ok(Some(Int(items.len() as i64))),
        ("slice", [Int(start), Int(end)]) => {
            let slice = &items[checked_range(*start, *end, items.len())?];
            budget.spend(slice.len())?;
            return Ok(Some(Value::list(slice.to_vec())));
        }
        _ => budget.spend(items.len())?,
    }
    let mut items = items
        .iter()
        .map(|item| match item.format() {
            // An array or a table stays one.
            Some(_) if name == "flatten" => Ok(item.clone()),
            _ => budget.unpack(item).cloned(),
        })
        .collect::<Result<Vec<_>, _>>()?;
    Ok(Some(match (name, rest) {
        ("join", [] | [Text(_)]) => {
            let separator = if let [Text(separator)] = rest { &**separator } else { "" };
            budget.spend_on_bytes(separator.len().saturating_mul(items.len()))?;
            let pieces = items.iter().map(|item| as_text(item, budget));
            Text(pieces.collect::<Result<Vec<_>, _>>()?.join(separator).into())
        }
        ("flatten", []) => {
            let mut flat = Vec::new();
            for item in &items {
                let inner =
                    if let List(inner) = item { &inner[..] } else { std::slice::from_ref(item) };
                budget.spend(inner.len())?;
                flat.extend_from_slice(inner);
            }
            Value::list(flat)
        }
        ("sort", []) => {
            let rounds = items.len().checked_ilog2().unwrap_or(0) as usize + 1;
            let bytes =
                items.iter().map(|item| item.weight().total_bytes() as usize).sum::<usize>();
            budget.spend_on_bytes(bytes.saturating_mul(rounds))?;
            items.iter().try_for_each(|item| budget.wait_for_store(item))?;
            if items.iter().any(|item| compare(item, &items[0]).is_none()) {
                return Err("`sort` needs a list of numbers or a list of strings".into());
            }
            items.sort_by(|a, b| compare(a, b).unwrap_or(Ordering::Equal));
            Value::list(items)
        }
        ("math.least" | "math.greatest", []) => return Ok(extreme(name, &items)),
        _ => return Ok(None),
    }))
}

fn on_others(name: &str, arguments: &[Value], budget: &mut Budget) -> Result<Option<Value>, Error> {
    Ok(Some(match (name, arguments) {
        (LOGICAL_NOT, [Bool(flag)]) => Bool(!flag),
        (NEGATE, [Float(number)]) => Float(-number),
        (NEGATE, [value]) if let Some(number) = value.as_integer() => integer(-number)?,
        ("size", [Bytes(bytes)]) => Int(bytes.len() as i64),
        ("size", [Map(map)]) => Int(map.len() as i64),
        ("lists.range", [Int(count @ 0..)]) => {
            budget.spend(*count as usize)?;
            Value::list((0..*count).map(Int).collect())
        }
        ("math.least" | "math.greatest", _) => return Ok(extreme(name, arguments)),
        _ => return Ok(None),
    }))
}

fn extreme(name: &str, numbers: &[Value]) -> Option<Value> {
    if numbers.iter().any(|number| as_float(number).is_none()) {
        return None;
    }
    let order = |a: &&Value, b: &&Value| compare(a, b).unwrap_or(Ordering::Equal);
    let numbers = numbers.iter();
    if name == "math.least" { numbers.min_by(order) } else { numbers.max_by(order) }.cloned()
}

fn checked_range(start: i64, end: i64, length: usize) -> Result<std::ops::Range<usize>, Error> {
    if 0 <= start && start <= end && end as usize <= length {
        return Ok(start as usize..end as usize);
    }
    Err(format!("{start} to {end} is out of range: the size is {length}").into())
}
