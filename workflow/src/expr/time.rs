//! Timestamps and durations: their ranges, their text, and time zones.

use std::sync::LazyLock;

use jiff::civil::{DateTime, date};
use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone, TimeZoneDatabase};
use jiff::{SignedDuration, Timestamp};

use super::operand::Operand;
use super::{Budget, Error, quoted};

pub(super) const UNIX_EPOCH: DateTime = date(1970, 1, 1).at(0, 0, 0, 0);
pub(super) const EARLIEST: DateTime = date(1, 1, 1).at(0, 0, 0, 0);
/// 10,000 years.
const LONGEST_SECONDS: u64 = 315_576_000_000;

/// The cost of computing a timestamp or a duration and writing its text.
const UNITS: usize = 10;

const SECOND_NANOS: i128 = 1_000_000_000;
const UNIT_NANOS: [(&str, i128); 9] = [
    ("ns", 1),
    ("us", 1_000),
    ("\u{b5}s", 1_000),
    ("\u{3bc}s", 1_000),
    ("ms", 1_000_000),
    ("s", SECOND_NANOS),
    ("m", 60 * SECOND_NANOS),
    ("h", 3_600 * SECOND_NANOS),
    ("d", 86_400 * SECOND_NANOS),
];

/// Makes the timestamp that lies `length` after `start`.
pub(super) fn timestamp(
    start: DateTime,
    length: SignedDuration,
    budget: &mut Budget,
) -> Result<Operand, Error> {
    budget.spend(UNITS)?;
    let utc = start.checked_add(length).ok().filter(|utc| *utc >= EARLIEST);
    let utc = utc.ok_or("a timestamp must lie in the years 1 to 9999")?;
    Ok(Operand::Timestamp(utc, format!("{utc}Z").into()))
}

/// Makes a duration. `None` stands for one that is too long to compute.
pub(super) fn duration(
    length: Option<SignedDuration>,
    budget: &mut Budget,
) -> Result<Operand, Error> {
    budget.spend(UNITS)?;
    let length = length.filter(|length| length.as_secs().unsigned_abs() <= LONGEST_SECONDS);
    let length = length.ok_or("a duration may be at most 10,000 years")?;
    let sign = if length.is_negative() { "-" } else { "" };
    let seconds = format!("{}.{:09}", length.as_secs().abs(), length.subsec_nanos().abs());
    let seconds = seconds.trim_end_matches('0').trim_end_matches('.');
    Ok(Operand::Duration(length, format!("{sign}{seconds}s").into()))
}

/// Reads RFC 3339.
pub(super) fn parse_timestamp(text: &str, budget: &mut Budget) -> Result<Operand, Error> {
    let pieces = Pieces::parse(text).ok();
    let read = pieces.and_then(|it| Some((it.date(), it.time()?, it.to_numeric_offset()?)));
    let (date, time, offset) = read.ok_or_else(|| {
        let form = "a date, a time and an offset, as in 2024-01-31T09:00:00Z";
        format!("`timestamp` cannot read {}: it needs {form}", quoted(text))
    })?;
    timestamp(date.to_datetime(time), Offset::UTC.duration_since(offset), budget)
}

/// Reads a sign and then numbers with units, such as `-1h30m` or `1.5s`.
pub(super) fn parse_duration(text: &str, budget: &mut Budget) -> Result<Operand, Error> {
    budget.spend(text.len())?;
    let (sign, unsigned) = split_sign(text);
    let nanos = if unsigned == "0" { Some(0) } else { sum_of_parts(unsigned) };
    let nanos = nanos.ok_or_else(|| {
        let form = "numbers with the units d, h, m, s, ms, us or ns, as in 1h30m";
        format!("`duration` cannot read {}: it needs {form}", quoted(text))
    })?;
    duration(SignedDuration::try_from_nanos_i128(i128::from(sign) * nanos), budget)
}

/// Returns the nanoseconds of a text such as `1h30m`. The sum saturates.
fn sum_of_parts(mut text: &str) -> Option<i128> {
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut sum: i128 = 0;
    loop {
        let (number, rest) = text.split_at(text.find(|c| !in_number(c))?);
        let (unit, rest) = rest.split_at(rest.find(in_number).unwrap_or(rest.len()));
        let (_, unit) = UNIT_NANOS.iter().find(|known| known.0 == unit)?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if whole.len() + fraction.len() == 0 || fraction.contains('.') {
            return None;
        }
        let nanos = |digit: u8| i128::from(digit - b'0') * unit;
        let whole = whole
            .bytes()
            .fold(0, |sum: i128, digit| sum.saturating_mul(10).saturating_add(nanos(digit)));
        let fraction = fraction.bytes().rfold(0, |sum, digit| (sum + nanos(digit)) / 10);
        sum = sum.saturating_add(whole).saturating_add(fraction);
        if rest.is_empty() {
            return Some(sum);
        }
        text = rest;
    }
}

fn split_sign(text: &str) -> (i32, &str) {
    match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    }
}

/// Finds a time zone by its IANA name, or makes one from an offset such as `+05:30`.
pub(super) fn zone(name: &str) -> Result<TimeZone, Error> {
    // Nodes' own copies may differ, and an expression must have one value wherever it is evaluated.
    static BUILT_IN: LazyLock<TimeZoneDatabase> = LazyLock::new(TimeZoneDatabase::bundled);
    let named = || BUILT_IN.get(name).ok().filter(|zone| !zone.is_unknown());
    fixed_offset(name).map(TimeZone::fixed).or_else(named).ok_or_else(|| {
        let form = "a name such as Europe/Lisbon, or an offset such as +05:30";
        format!("unknown time zone {}: write {form}", quoted(name)).into()
    })
}

fn fixed_offset(text: &str) -> Option<Offset> {
    let (sign, unsigned) = split_sign(text);
    let (hours, minutes) = unsigned.split_once(':')?;
    let below = |limit, digits: &str| digits.parse::<u8>().ok().filter(|n| *n < limit);
    let minutes = i32::from(below(24, hours)?) * 60 + i32::from(below(60, minutes)?);
    Offset::from_seconds(sign * minutes * 60).ok()
}

/// Returns what a zone's clocks show at a time in UTC.
pub(super) fn in_zone(utc: DateTime, name: &str, budget: &mut Budget) -> Result<DateTime, Error> {
    budget.spend(UNITS)?;
    let offset = zone(name)?.to_offset(Offset::UTC.to_timestamp(utc).unwrap_or(Timestamp::MAX));
    let local = utc.checked_add(offset.duration_since(Offset::UTC));
    local.map_err(|_| "in that time zone, it is past the year 9999".into())
}
