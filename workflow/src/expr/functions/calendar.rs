//! The parts of a timestamp or a duration.

use jiff::SignedDuration;
use jiff::civil::DateTime;
use levada_proto::Value::{Int, Text};

use super::Outcome;
use crate::expr::operand::Operand::{self, Plain};
use crate::expr::{Budget, time};

pub(super) fn of_timestamp(
    name: &str,
    utc: DateTime,
    rest: &[Operand],
    budget: &mut Budget,
) -> Outcome {
    let part: fn(DateTime) -> i16 = match name {
        "getFullYear" => |time| time.year(),
        "getMonth" => |time| (time.month() - 1).into(),
        "getDate" => |time| time.day().into(),
        "getDayOfMonth" => |time| (time.day() - 1).into(),
        "getDayOfWeek" => |time| time.weekday().to_sunday_zero_offset().into(),
        "getDayOfYear" => |time| time.day_of_year() - 1,
        "getHours" => |time| time.hour().into(),
        "getMinutes" => |time| time.minute().into(),
        "getSeconds" => |time| time.second().into(),
        "getMilliseconds" => |time| time.millisecond(),
        _ => return Ok(None),
    };
    let local = match rest {
        [] => utc,
        [Plain(Text(zone))] => time::in_zone(utc, zone, budget)?,
        _ => return Ok(None),
    };
    Ok(Some(Int(part(local).into()).into()))
}

pub(super) fn of_duration(name: &str, length: SignedDuration) -> Option<Operand> {
    Some(Plain(Int(match name {
        "getHours" => length.as_hours(),
        "getMinutes" => length.as_mins(),
        "getSeconds" => length.as_secs(),
        // CEL defines this one as a part of the last second, and the others as totals.
        "getMilliseconds" => length.subsec_millis().into(),
        _ => return None,
    })))
}
