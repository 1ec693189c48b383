//! `schedules`, and the instants at which they fire. Instants are seconds since 1970.

use std::collections::VecDeque;

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};
use levada_proto::Value;

use crate::expr::Template;
use crate::keys;
use crate::mistake::Mistake;
use crate::yaml::Node;

const MAX_SCHEDULES: usize = 100;

#[derive(Debug)]
pub struct Schedule {
    /// The same in every version with the same times.
    pub id: String,
    cron: Cron,
    zone: TimeZone,
    pub input: Value,
    pub missed: Missed,
    pub overlap: Overlap,
}

/// Which of the firings that were due while its keeper was down are made up for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missed {
    Skip,
    Latest,
    All,
}

/// What becomes of a firing while the run of the one before is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    Skip,
    Queue,
    Allow,
}

impl Schedule {
    pub(crate) fn read_all(node: &Node) -> Result<Vec<Self>, Mistake> {
        let nodes = node.list("`schedules`")?;
        if let Some(extra) = nodes.get(MAX_SCHEDULES) {
            return Err(
                extra.mistake(format!("a workflow may have at most {MAX_SCHEDULES} schedules"))
            );
        }
        let mut schedules = nodes.iter().map(Self::read).collect::<Result<Vec<_>, _>>()?;
        for index in (0..schedules.len()).rev() {
            let twins =
                schedules[..index].iter().filter(|other| other.id == schedules[index].id).count();
            schedules[index].id =
                crate::pack::version_of(format!("{} {twins}", schedules[index].id).as_bytes());
        }
        Ok(schedules)
    }

    fn read(node: &Node) -> Result<Self, Mistake> {
        let fields = node.fields("a schedule", keys::SCHEDULE)?;
        let example =
            "write minute, hour, day, month and weekday, such as `cron: \"30 6 * * mon-fri\"`";
        let times = fields.require("cron", example)?;
        let text = times.short_text("`cron`")?.split_whitespace().collect::<Vec<_>>().join(" ");
        let parser =
            CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed).build();
        let cron = parser
            .parse(&text)
            .map_err(|error| times.mistake(format!("bad `cron`: {error}")).help(example))?;
        if cron.find_next_occurrence(&DateTime::constant(2000, 1, 1, 0, 0, 0, 0), true).is_err() {
            return Err(times.mistake("this `cron` never fires").help("no month has that day"));
        }
        let zone = fields.get("timezone").map_or(Ok(TimeZone::UTC), time_zone)?;
        Ok(Self {
            id: format!("{text} {}", zone.iana_name().unwrap_or_default()),
            cron,
            zone,
            input: fields.get("input").map_or(Ok(Value::record([])), constant)?,
            missed: fields
                .get("missed")
                .map_or(Ok(Missed::Latest), |n| n.choice("missed", keys::MISSED))?,
            overlap: fields
                .get("overlap")
                .map_or(Ok(Overlap::Skip), |n| n.choice("overlap", keys::OVERLAPS))?,
        })
    }

    /// A time that daylight saving skips fires when the gap ends, and one that it repeats the first time.
    pub fn next_after(&self, instant: i64) -> Option<i64> {
        let mut local = self.zone.to_datetime(Timestamp::from_second(instant).ok()?);
        loop {
            local = self.cron.find_next_occurrence(&local, false).ok()?;
            let ambiguous = self.zone.to_ambiguous_timestamp(local);
            let earlier = ambiguous.earlier().ok()?;
            let next = match ambiguous.offset() {
                AmbiguousOffset::Gap { .. } => self.zone.following(earlier).next()?.timestamp(),
                _ => earlier,
            };
            if next.as_second() > instant {
                return Some(next.as_second());
            }
        }
    }

    /// The last `count` after one instant and up to another, without going through all before them.
    pub fn latest(&self, after: i64, upto: i64, count: usize) -> VecDeque<i64> {
        let mut reach = 1000;
        loop {
            let from = after.max(upto - reach);
            let all = std::iter::successors(self.next_after(from), |last| self.next_after(*last));
            let mut found: VecDeque<i64> = all.take_while(|instant| *instant <= upto).collect();
            if found.len() >= count || from == after {
                return found.split_off(found.len().saturating_sub(count));
            }
            reach *= 4;
        }
    }
}

fn time_zone(node: &Node) -> Result<TimeZone, Mistake> {
    let name = node.short_text("`timezone`")?;
    TimeZone::get(name).map_err(|_| {
        let known: Vec<String> = jiff::tz::db().available().map(|name| name.to_string()).collect();
        node.mistake(format!("unknown time zone `{name}`"))
            .help("name one of the IANA database, such as `Europe/Lisbon`")
            .suggest(name, known.iter().map(String::as_str))
    })
}

fn constant(node: &Node) -> Result<Value, Mistake> {
    let Template { expression, reads } = Template::read(node)?;
    if let Some(read) = reads.first() {
        return Err(Mistake::new(
            read.span.clone(),
            format!("a schedule's `input` cannot read `{}`", read.name),
        )
        .help("steps can read `run.scheduled_at`"));
    }
    expression.evaluate(&|_| Value::Null).map_err(|why| node.mistake(why))
}
