//! Types, and the functions that turn one into another.

use std::sync::Arc;

use jiff::SignedDuration;
use levada_proto::Value::{self, Bool, Bytes, Float, Int, List, Map, Null, Text};

use super::Outcome;
use crate::expr::operand::Operand::{self, Duration, Plain, Timestamp};
use crate::expr::operators::{as_float, float, integer};
use crate::expr::{Budget, Error, quoted, time};

const TIMESTAMP: &str = "google.protobuf.Timestamp";
const DURATION: &str = "google.protobuf.Duration";

/// Each name of a type, and what `type` gives for a value of it. There is one type of integer, and
/// a type is a string.
pub(in crate::expr) const TYPE_NAMES: [(&str, &str); 11] = [
    ("null_type", "null_type"),
    ("bool", "bool"),
    ("int", "int"),
    ("uint", "int"),
    ("double", "double"),
    ("string", "string"),
    ("bytes", "bytes"),
    ("list", "list"),
    ("map", "map"),
    (TIMESTAMP, TIMESTAMP),
    (DURATION, DURATION),
];

pub(super) fn call(name: &str, operand: &Operand, budget: &mut Budget) -> Outcome {
    Ok(Some(match (name, operand) {
        ("type", _) => Plain(type_of(operand).into()),
        ("timestamp", Timestamp(..)) | ("duration", Duration(..)) => operand.clone(),
        ("timestamp", Plain(Text(text))) => time::parse_timestamp(text, budget)?,
        ("duration", Plain(Text(text))) => time::parse_duration(text, budget)?,
        ("timestamp", Plain(number)) if let Some(length) = seconds(number) => {
            time::timestamp(time::UNIX_EPOCH, length, budget)?
        }
        ("duration", Plain(number)) if let Some(length) = seconds(number) => {
            time::duration(Some(length), budget)?
        }
        ("int", Timestamp(utc, _)) => {
            let length = utc.duration_since(time::UNIX_EPOCH);
            Plain(Int(length.as_secs() - i64::from(length.subsec_nanos() < 0)))
        }
        (_, Plain(value)) => return Ok(convert(name, value, budget)?.map(Plain)),
        ("string", _) => Plain(Text(as_text(&operand.clone().into_value(), budget)?)),
        _ => return Ok(None),
    }))
}

/// Reads a number of seconds. One that is far out of range saturates.
fn seconds(number: &Value) -> Option<SignedDuration> {
    let seconds = as_float(number)?;
    // In a float as large as a Unix time, the digits after the microseconds are noise.
    let step_nanos = if seconds.abs() < 1e6 { 1.0 } else { 1e3 };
    let nanos = (seconds.fract() * 1e9 / step_nanos).round() * step_nanos;
    let whole = SignedDuration::from_secs(seconds as i64);
    Some(whole.saturating_add(SignedDuration::from_nanos(nanos as i64)))
}

fn type_of(operand: &Operand) -> &'static str {
    match operand.as_value() {
        None if matches!(operand, Timestamp(..)) => TIMESTAMP,
        None => DURATION,
        Some(Null) => "null_type",
        Some(Bool(_)) => "bool",
        Some(Int(_) | Value::UInt(_)) => "int",
        Some(Float(_)) => "double",
        Some(Text(_)) => "string",
        Some(Bytes(_) | Value::Packed(_)) => "bytes",
        Some(List(_)) => "list",
        Some(Map(_)) => "map",
    }
}

/// Returns true for the empty or zero value of a type. The operand must be unpacked.
pub(in crate::expr) fn is_zero(operand: &Operand) -> bool {
    match operand {
        Timestamp(utc, _) => *utc == time::EARLIEST,
        Duration(length, _) => length.is_zero(),
        Operand::Mixed(_) => false,
        Plain(Null | Bool(false)) => true,
        Plain(Text(text)) => text.is_empty(),
        Plain(Bytes(bytes)) => bytes.is_empty(),
        Plain(List(items)) => items.is_empty(),
        Plain(Map(map)) => map.is_empty(),
        Plain(other) => as_float(other) == Some(0.0),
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
pub(in crate::expr) fn as_text(value: &Value, budget: &mut Budget) -> Result<Arc<str>, Error> {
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
