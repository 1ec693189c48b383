//! Times in a request's query.

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use levada_api::Problem;
use levada_home::Micros;

/// Reads the parameter `name`: an RFC 3339 time, a date, or a duration before `now`.
pub(super) fn read(name: &str, text: &str, now: Micros) -> Result<Micros, Problem> {
    parse(text, now).ok_or_else(|| {
        // A query turns `+` into a space.
        let advice = if text.contains(' ') { "; in a URL, write `+` as `%2B`" } else { "" };
        Problem::bad_request(format!(
            "`{name}` must be a duration ago such as `12h`, a date such as `2030-01-31`, or a time with \
             its offset such as `2030-01-31T06:00:00Z`{advice}"
        ))
    })
}

fn parse(text: &str, now: Micros) -> Option<Micros> {
    // A bare number could be meant as a year or as seconds since 1970, so a unit is required.
    if let Some(ago) =
        levada_workflow::parse_duration(text).filter(|_| text.parse::<f64>().is_err())
    {
        return Some(now.saturating_sub(ago.as_micros().try_into().unwrap_or(Micros::MAX)));
    }
    let time = match text.len() == "2030-01-31".len() {
        true => text.parse::<Date>().ok()?.to_zoned_datetime(TimeZone::UTC).ok()?.timestamp(),
        false => text.parse::<Timestamp>().ok()?,
    };
    Some(time.as_microsecond().max(0) as Micros)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_a_duration_ago_a_date_or_rfc_3339() {
        let seconds = |text| parse(text, 100_000_000_000).map(|at| at / 1_000_000);
        assert_eq!(seconds("1h30m"), Some(94_600));
        assert_eq!(seconds("999999999999d"), Some(0));
        assert_eq!(seconds("1970-01-02"), Some(86_400));
        assert_eq!(seconds("1970-01-02T01:00:00.5+01:00"), Some(86_400));
        assert_eq!(seconds("1960-01-01T00:00:00Z"), Some(0));
        for bad in
            ["", "2030", "1700000000", "inf", "-1h", "2030-02-30", "2030-01-31T06:00:00", "é"]
        {
            assert_eq!(seconds(bad), None, "{bad}");
        }
    }
}
