//! Durations and sizes.

use std::time::Duration;

use levada_proto::Value;

use crate::mistake::Mistake;
use crate::yaml::{Kind, Node};

const MAX_DAYS: u64 = 3650;
pub(crate) const LONGEST: Duration = Duration::from_secs(MAX_DAYS * 24 * 3600);

/// Reads `250ms`, `1h30m` or a number of seconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
    // humantime reads `5M` as five months, which is never what was meant.
    let with_units = humantime::parse_duration(text).ok().filter(|_| !text.contains('M'));
    with_units.or_else(|| seconds(text.parse().ok()?))
}

fn seconds(seconds: f64) -> Option<Duration> {
    (seconds >= 0.0).then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// Reads an expression's value as a duration. The value must be unpacked.
pub fn duration_of(value: &Value, what: &str) -> Result<Duration, String> {
    let parsed = match value {
        Value::Float(number) => seconds(*number),
        Value::Text(text) => parse_duration(text),
        other => other.as_integer().and_then(|number| seconds(number as f64)),
    };
    let rule =
        || format!("{what} must be a duration such as `30s`, or seconds, up to {MAX_DAYS} days");
    parsed.filter(|duration| *duration <= LONGEST).ok_or_else(rule)
}

pub(crate) fn duration(node: &Node, what: &str) -> Result<Duration, Mistake> {
    let parsed = match &node.kind {
        Kind::Integer(number) => seconds(*number as f64),
        Kind::Float(number) => seconds(*number),
        Kind::Text(text) => parse_duration(text),
        _ => None,
    };
    match parsed {
        Some(duration) if duration <= LONGEST => Ok(duration),
        Some(_) => Err(node.mistake(format!("{what} may be at most {MAX_DAYS} days"))),
        None => Err(node
            .mistake(format!("{what} must be a duration"))
            .help("write `250ms`, `30s`, `5m`, `1h30m`, `7d` or a number of seconds")),
    }
}

pub(crate) fn timeout(node: &Node, what: &str) -> Result<Duration, Mistake> {
    let duration = duration(node, what)?;
    if duration.is_zero() {
        return Err(node.mistake(format!("{what} must be longer than zero")));
    }
    Ok(duration)
}

pub(crate) fn size_bytes(node: &Node, what: &str) -> Result<u64, Mistake> {
    let help = "write `512Mi`, `512MiB`, `2Gi` or `500MB`";
    let parsed = match &node.kind {
        Kind::Integer(_) | Kind::Float(_) => {
            let message = format!("{what} needs a unit: a bare number is ambiguous");
            return Err(node.mistake(message).help(help));
        }
        Kind::Text(text) => parse_size(text),
        _ => None,
    };
    parsed.ok_or_else(|| node.mistake(format!("{what} must be a size")).help(help))
}

/// Reads `512Mi`, `2GiB` or `500MB` as bytes.
pub fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic())?);
    let unit_bytes: u64 = match unit.strip_suffix('B').unwrap_or(unit) {
        "" => 1,
        "k" | "K" => 1_000,
        "M" => 1_000_000,
        "G" => 1_000_000_000,
        "T" => 1_000_000_000_000,
        "Ki" => 1 << 10,
        "Mi" => 1 << 20,
        "Gi" => 1 << 30,
        "Ti" => 1 << 40,
        _ => return None,
    };
    let bytes = number.trim().parse::<f64>().ok()? * unit_bytes as f64;
    (1.0..i64::MAX as f64).contains(&bytes).then_some(bytes as u64)
}
