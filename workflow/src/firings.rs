//! The instants at which a cron expression fires in a time zone. Instants are seconds since 1970.

use croner::Cron;
use croner::errors::CronError;
use croner::parser::{CronParser, Seconds, Year};
use jiff::Timestamp;
use jiff::civil::{DateTime, Time};
use jiff::tz::{AmbiguousOffset, TimeZone};

const DAY_SECONDS: i64 = 24 * 3600;

#[derive(Debug)]
pub struct Firings {
    cron: Cron,
    zone: TimeZone,
    /// True if it names an interval rather than times of day, and so also fires in a repeated hour.
    is_interval: bool,
}

impl Firings {
    /// Parses a cron expression. As in Vixie cron, a field that begins with `*` counts as a
    /// wildcard.
    pub(crate) fn parse(text: &str, zone: TimeZone) -> Result<Self, CronError> {
        // Fields are counted from the end, because the first one, for seconds, is optional.
        let is_starred =
            |index| text.split_whitespace().nth_back(index).is_some_and(|f| f.starts_with('*'));
        let [weekday, _month, day, hour, minute] = [0, 1, 2, 3, 4].map(is_starred);
        let cron = CronParser::builder()
            .seconds(Seconds::Optional)
            .year(Year::Disallowed)
            .dom_and_dow(day || weekday)
            .build()
            .parse(text)?;
        let is_interval = minute || hour || cron.pattern.hours.values().len() == 24;
        Ok(Self { cron, zone, is_interval })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.cron.find_next_occurrence(&DateTime::constant(2000, 1, 1, 0, 0, 0, 0), true).is_err()
    }

    /// Returns the first firing after `instant`.
    pub fn next_after(&self, instant: i64) -> Option<i64> {
        let instant = Timestamp::from_second(instant).ok()?;
        let repeat = self.is_interval.then(|| self.next_in_second_pass(instant)).flatten();
        self.next_in_first_pass(instant).into_iter().chain(repeat).min().map(Timestamp::as_second)
    }

    /// Returns the next firing. A repeated local time counts at its first pass, and a skipped one
    /// at the end of the gap.
    fn next_in_first_pass(&self, instant: Timestamp) -> Option<Timestamp> {
        let mut local = self.zone.to_datetime(instant);
        loop {
            local = self.cron.find_next_occurrence(&local, false).ok()?;
            let ambiguous = self.zone.to_ambiguous_timestamp(local);
            let earlier = ambiguous.earlier().ok()?;
            let next = match ambiguous.offset() {
                AmbiguousOffset::Gap { .. } => self.zone.following(earlier).next()?.timestamp(),
                _ => earlier,
            };
            if next > instant {
                return Some(next);
            }
        }
    }

    /// If `instant` is in a repeated hour, returns the next firing by the clock that was put back.
    fn next_in_second_pass(&self, instant: Timestamp) -> Option<Timestamp> {
        let local = self.zone.to_datetime(instant);
        let AmbiguousOffset::Fold { before, after } =
            self.zone.to_ambiguous_timestamp(local).offset()
        else {
            return None;
        };
        let next = if self.zone.to_offset(instant) == before {
            let change = self.zone.following(instant).next()?.timestamp();
            self.cron.find_next_occurrence(&after.to_datetime(change), true)
        } else {
            self.cron.find_next_occurrence(&local, false)
        };
        self.zone.to_ambiguous_timestamp(next.ok()?).later().ok()
    }

    /// Returns the firings after one instant and up to another, in order.
    pub fn between(&self, after: i64, upto: i64) -> impl Iterator<Item = i64> {
        std::iter::successors(self.next_after(after), |last| self.next_after(*last))
            .take_while(move |instant| *instant <= upto)
    }

    /// Returns the last of `between`, without going through all before it.
    pub fn latest(&self, after: i64, upto: i64) -> Option<i64> {
        let mut reach = 60;
        loop {
            let from = after.max(upto - reach);
            match self.between(from, upto).last() {
                None if from > after => reach *= 4,
                found => return found,
            }
        }
    }

    /// Counts `between` a day at a time, so that a long outage is counted quickly.
    pub fn count(&self, mut after: i64, upto: i64) -> u64 {
        let mut count = 0;
        while let Some(first) = self.next_after(after).filter(|first| *first <= upto)
            && let Ok(at) = Timestamp::from_second(first)
            && let Ok(just_before) = Timestamp::from_second(first - 1)
        {
            // The stretch ends with the local day, or before the zone's offset changes.
            let time = self.zone.to_datetime(at).time().duration_since(Time::midnight()).as_secs();
            let change = self.zone.following(just_before).next();
            let steady_upto = change.map_or(upto, |change| change.timestamp().as_second() - 1);
            after = (first + DAY_SECONDS - 1 - time).min(steady_upto).clamp(first, upto);
            count += 1 + self.count_in_day(time + after - first) - self.count_in_day(time);
        }
        count
    }

    /// Counts the times of day that match, up to and including that many seconds after midnight.
    fn count_in_day(&self, time: i64) -> u64 {
        let pattern = &self.cron.pattern;
        let fields = [
            (&pattern.seconds, time % 60),
            (&pattern.minutes, time / 60 % 60),
            (&pattern.hours, time / 3600),
        ];
        // `whole` is the number of matches in one unit of the field, such as in one matching hour.
        let (mut count, mut whole) = (1, 1);
        for (field, current) in fields {
            let (values, current) = (field.values(), current as u16);
            let earlier = values.iter().filter(|value| **value < current).count() as u64;
            count = earlier * whole + if values.contains(&current) { count } else { 0 };
            whole *= values.len() as u64;
        }
        count
    }
}
