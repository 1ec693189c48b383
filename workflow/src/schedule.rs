//! Reads a workflow's `schedules`.

use jiff::tz::TimeZone;
use levada_proto::Value;

use crate::expr::Template;
use crate::firings::Firings;
use crate::keys;
use crate::mistake::Mistake;
use crate::yaml::Node;

const MAX_SCHEDULES: usize = 100;

#[derive(Debug)]
pub struct Schedule {
    /// Its id, which is the same in every version with the same times.
    pub id: String,
    pub cron: String,
    pub timezone: String,
    pub firings: Firings,
    pub input: Value,
    pub missed: Missed,
    pub overlap: Overlap,
}

/// Which missed firings still start a run, once the workflow's coordinator is back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missed {
    Skip,
    Latest,
    All,
}

/// What a firing does while the run of the one before is under way.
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
        let zone = fields.get("timezone").map_or(Ok(TimeZone::UTC), time_zone)?;
        let timezone = zone.iana_name().unwrap_or_default().to_owned();
        let firings = Firings::parse(&text, zone)
            .map_err(|error| times.mistake(format!("bad `cron`: {error}")).help(example))?;
        if firings.is_empty() {
            return Err(times.mistake("this `cron` never fires").help("no month has that day"));
        }
        Ok(Self {
            id: format!("{text} {timezone}"),
            cron: text,
            timezone,
            firings,
            input: fields.get("input").map_or(Ok(Value::record([])), constant)?,
            missed: fields
                .get("missed")
                .map_or(Ok(Missed::Latest), |n| n.choice("missed", keys::MISSED))?,
            overlap: fields
                .get("overlap")
                .map_or(Ok(Overlap::Skip), |n| n.choice("overlap", keys::OVERLAPS))?,
        })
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
    expression
        .evaluate(&|_| Value::Null, &crate::TimeSlice::unlimited())
        .map_err(|why| node.mistake(why))
}
