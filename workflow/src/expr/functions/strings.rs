//! The methods of a string. Positions count characters.

use levada_proto::Value::{self, Bool, Bytes, Int, Text};

use super::{Outcome, checked_range};
use crate::expr::operand::Operand::{self, Plain};
use crate::expr::{Budget, Error};

/// How many bytes can be rewritten a character at a time in one unit.
const REWRITTEN_BYTES_A_UNIT: usize = 8;

pub(super) fn call(name: &str, text: &str, rest: &[Operand], budget: &mut Budget) -> Outcome {
    Ok(Some(Plain(match (name, rest) {
        ("size", []) => Int(length(text)),
        ("bytes", []) => Bytes(text.as_bytes().to_vec().into()),
        ("contains", [Plain(Text(part))]) => Bool(text.contains(&**part)),
        ("startsWith", [Plain(Text(part))]) => Bool(text.starts_with(&**part)),
        ("endsWith", [Plain(Text(part))]) => Bool(text.ends_with(&**part)),
        ("lowerAscii", []) => Text(text.to_ascii_lowercase().into()),
        ("upperAscii", []) => Text(text.to_ascii_uppercase().into()),
        ("trim", []) => text.trim().into(),
        ("reverse", []) => {
            budget.spend(text.len() / REWRITTEN_BYTES_A_UNIT)?;
            Text(text.chars().rev().collect::<String>().into())
        }
        ("strings.quote", []) => {
            budget.spend(text.len() / REWRITTEN_BYTES_A_UNIT)?;
            Text(quote(text).into())
        }
        ("charAt", [Plain(Int(index))]) => {
            let start = offset(text, *index)?;
            text[start..text.ceil_char_boundary(start + 1)].into()
        }
        ("indexOf", [Plain(Text(part)), more @ ..]) if let Some(from) = integer_or(0, more) => {
            let start = offset(text, from)?;
            position(text, text[start..].find(&**part).map(|at| start + at))
        }
        ("lastIndexOf", [Plain(Text(part)), more @ ..])
            if let Some(from) = integer_or(length(text), more) =>
        {
            let end = text.floor_char_boundary(offset(text, from)? + part.len());
            position(text, text[..end].rfind(&**part))
        }
        ("substring", [Plain(Int(start)), more @ ..])
            if let Some(end) = integer_or(length(text), more) =>
        {
            let range = checked_range(*start, end, length(text) as usize)?;
            Text(text.chars().skip(range.start).take(range.len()).collect::<String>().into())
        }
        ("replace", [Plain(Text(old)), Plain(Text(new)), more @ ..])
            if let Some(most) = limit(more) =>
        {
            let units = 1 + new.len().div_ceil(32);
            text.matches(&**old).take(most).try_for_each(|_| budget.spend(units))?;
            Text(text.replacen(&**old, new, most).into())
        }
        ("split", [Plain(Text(separator)), more @ ..]) if let Some(most) = limit(more) => {
            text.matches(&**separator).take(most).try_for_each(|_| budget.spend(2))?;
            Value::list(split(text, separator, most))
        }
        _ => return Ok(None),
    })))
}

fn length(text: &str) -> i64 {
    text.chars().count() as i64
}

/// Reads a last argument that may be left out.
fn integer_or(default: i64, arguments: &[Operand]) -> Option<i64> {
    match arguments {
        [] => Some(default),
        [Plain(Int(number))] => Some(*number),
        _ => None,
    }
}

/// Reads a limit. One that is negative or left out is no limit.
fn limit(arguments: &[Operand]) -> Option<usize> {
    integer_or(-1, arguments).map(|most| most.try_into().unwrap_or(usize::MAX))
}

/// Returns the offset in bytes of the character at `index`, or of the end.
fn offset(text: &str, index: i64) -> Result<usize, Error> {
    let mut offsets = text.char_indices().map(|(offset, _)| offset).chain([text.len()]);
    let found = usize::try_from(index).ok().and_then(|index| offsets.nth(index));
    found.ok_or_else(|| format!("{index} is out of range: the size is {}", length(text)).into())
}

fn position(text: &str, offset: Option<usize>) -> Value {
    Int(offset.map_or(-1, |offset| length(&text[..offset])))
}

fn split(text: &str, separator: &str, most: usize) -> Vec<Value> {
    if !separator.is_empty() {
        return text.splitn(most, separator).map(Value::from).collect();
    }
    // Rust finds the empty string at both ends too; CEL does not.
    let pieces = text.splitn(most.saturating_add(1), "");
    pieces.filter(|piece| !piece.is_empty()).take(most).map(Value::from).collect()
}

/// Writes a string as a literal of CEL.
fn quote(text: &str) -> String {
    let mut literal = String::from('"');
    for character in text.chars() {
        match character {
            '\x07'..='\r' => {
                literal.extend(['\\', b"abtnvfr"[character as usize - 7].into()]);
            }
            '\\' | '"' => literal.extend(['\\', character]),
            _ => literal.push(character),
        }
    }
    literal + "\""
}
