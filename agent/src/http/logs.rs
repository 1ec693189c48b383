//! What a run's functions printed. Each node keeps its own lines, and a cursor has a place for
//! each.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::mem::take;
use std::ops::ControlFlow;
use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::response::Response;
use levada_api::shapes::Time;
use levada_api::{Caller, Problem, Segments, json_response};
use levada_instance::Mask;
use levada_proto::{NodeId, RunId};
use levada_steplog::{Line, Loss, Position};
use levada_system::blocking;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::dropped::{Dropped, Kind};
use super::nodes::Gathered;
use super::paging::{not_a_cursor, page_size};
use super::problems::unknown_run;
use super::runs;
use super::state::Records;
use super::steps::{Attempt, indexes};

const DEFAULT_LINES: usize = 1000;
const MAX_LINES: usize = 10_000;
/// The most text in one node's part of a page.
const PAGE_BYTES: usize = 1 << 20;

type Cursor = BTreeMap<NodeId, Position>;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Wanted {
    /// Only the lines of the step with this id.
    step: Option<String>,
    /// Only those of this item: the index of each `foreach` around the step, such as `3` or `3,0`.
    items: Option<String>,
    /// Only those of this turn of each `loop` around the step, in the same form.
    turns: Option<String>,
    /// Only those of this attempt; the first is 1.
    attempt: Option<u32>,
    /// Only those printed when the run had been redriven this often; 0 is before any redrive.
    redrive: Option<u32>,
    /// By default 1,000, and at most 10,000.
    limit: Option<usize>,
    /// Give the last lines, this many, in place of the first. At most 10,000.
    tail: Option<usize>,
    /// The `next` of the page before.
    cursor: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Logs {
    /// In the order of their nodes' clocks.
    lines: Vec<LogLine>,
    /// Where to go on, now or later.
    next: String,
    /// Whether more are there already.
    more: bool,
    /// With `tail`, whether lines before these are on record.
    earlier: bool,
    /// How many those are.
    omitted: usize,
    /// Whether the run had ended before these were read.
    ended: bool,
    /// Why lines that the run printed are not on record, whichever step they were of.
    dropped: Vec<Dropped>,
    /// Those that did not answer.
    missing_nodes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct LogLine {
    at: Time,
    #[serde(flatten)]
    attempt: Attempt,
    text: String,
}

/// The query for one node's lines.
#[derive(Clone, Serialize, Deserialize)]
struct Search {
    step: Option<String>,
    items: Option<Vec<u32>>,
    turns: Option<Vec<u32>>,
    attempt: Option<u32>,
    redrive: Option<u32>,
    limit: usize,
    /// True if the last `limit` lines are wanted.
    #[serde(default)]
    is_tail: bool,
    after: Position,
}

/// A `Search`, as JSON in hexadecimal.
#[derive(Deserialize)]
pub(super) struct Asked {
    #[serde(with = "hex")]
    search: Vec<u8>,
}

#[derive(Default, Serialize, Deserialize)]
struct Found {
    lines: VecDeque<(Position, Line<'static>)>,
    has_more: bool,
    /// For a tail: the number of lines before these, and the position of the last of all.
    #[serde(default)]
    omitted: usize,
    end: Option<Position>,
    losses: BTreeSet<Loss>,
}

pub(super) async fn list(
    State(records): State<Arc<Records>>,
    id: Segments<String>,
    caller: Caller,
    query: Result<Query<Wanted>, QueryRejection>,
) -> Result<Response, Problem> {
    let (run, Wanted { step, items, turns, attempt, redrive, limit, tail, cursor }) =
        (runs::find(&records.home, &id?.0, &caller).await?, query?.0);
    let (id, ended, is_tail) = (run.id, run.head.ended.is_some(), tail.is_some());
    let limit = match (tail, limit) {
        (None, _) => page_size(limit, DEFAULT_LINES, MAX_LINES)?,
        (Some(tail @ ..=MAX_LINES), None) => tail,
        (Some(_), None) => {
            return Err(Problem::bad_request(format!("`tail` may be at most {MAX_LINES}")));
        }
        (Some(_), Some(_)) => return Err(Problem::bad_request("give `tail` or `limit`, not both")),
    };
    let cursor = read_cursor(&cursor.unwrap_or_default()).ok_or_else(not_a_cursor)?;
    let (items, turns) = (indexes("items", items)?, indexes("turns", turns)?);
    let all =
        Search { step, items, turns, attempt, redrive, limit, is_tail, after: Position::default() };
    let search =
        |node| Search { after: cursor.get(&node).copied().unwrap_or_default(), ..all.clone() };
    let ask = |node| {
        let search = hex::encode(serde_json::json!(search(node)).to_string());
        records.nodes.ask_for(node, format!("/peer/logs/{id}?search={search}"))
    };
    let found = records.nodes.gather(look(&records, id, search(records.nodes.own)), ask).await;
    // The mask is made afterwards, so that it has every secret that these lines can hold.
    let mask = match found.answers.iter().any(|(_, found)| !found.lines.is_empty()) {
        true => records.masks.for_messages(&run).await?,
        false => Mask::default(),
    };
    Ok(blocking(move || {
        let mut logs = merge(found, cursor, &all, ended);
        logs.lines.iter_mut().for_each(|line| line.text = mask.text(take(&mut line.text)));
        json_response(logs)
    })
    .await)
}

pub(super) async fn tell_peer(
    State(records): State<Arc<Records>>,
    id: Segments<String>,
    query: Result<Query<Asked>, QueryRejection>,
) -> Result<Response, Problem> {
    let (id, search) = (id?.0, serde_json::from_slice(&query?.search));
    let search = search.map_err(|error| Problem::bad_request(error.to_string()))?;
    Ok(json_response(look(&records, id.parse().map_err(|()| unknown_run(&id))?, search).await))
}

impl Search {
    fn wants(&self, Line { source, redrive, .. }: &Line) -> bool {
        self.step.as_ref().is_none_or(|step| *step == source.step)
            && self.items.as_ref().is_none_or(|items| **items == *source.items)
            && self.turns.as_ref().is_none_or(|turns| **turns == *source.iterations)
            && self.attempt.is_none_or(|attempt| attempt == source.attempt)
            && self.redrive.is_none_or(|wanted| wanted == *redrive)
    }
}

async fn look(records: &Records, run: RunId, search: Search) -> Found {
    let recorder = records.recorder.clone();
    blocking(move || {
        let (mut found, mut bytes) = (Found::default(), 0);
        found.losses = recorder.step_log.lines(run, search.after, |position, line| {
            if !search.wants(&line) {
                return ControlFlow::Continue(());
            }
            if !search.is_tail && (found.lines.len() == search.limit || bytes >= PAGE_BYTES) {
                found.has_more = true;
                return ControlFlow::Break(());
            }
            bytes += line.text.len();
            found.lines.push_back((position, line));
            found.end = search.is_tail.then_some(position);
            if found.lines.len() > search.limit {
                found.lines.pop_front();
                found.omitted += 1;
            }
            ControlFlow::Continue(())
        });
        found
    })
    .await
}

fn merge(
    Gathered { mut answers, missing_nodes }: Gathered<Found>,
    mut cursor: Cursor,
    &Search { limit, is_tail, .. }: &Search,
    ended: bool,
) -> Logs {
    let next_of = |index, found: &Found| Some(Reverse((found.lines.front()?.1.at, index)));
    let mut heads: BinaryHeap<_> = answers
        .iter()
        .enumerate()
        .filter_map(|(index, (_, found))| next_of(index, found))
        .collect();
    let mut lines = Vec::new();
    while (is_tail || lines.len() < limit)
        && let Some(Reverse((_, index))) = heads.pop()
        && let (member, found) = &mut answers[index]
        && let Some((position, Line { source, at, text, redrive })) = found.lines.pop_front()
    {
        cursor.insert(member.id, position);
        let attempt = Attempt::new(source, redrive, &member.name);
        lines.push(LogLine { at: Time::from_micros(at), attempt, text: text.into() });
        heads.extend(next_of(index, found));
        // Lines that this node has not sent yet may come before the other nodes' next lines.
        if found.lines.is_empty() && found.has_more {
            break;
        }
    }
    cursor.extend(answers.iter().filter_map(|(member, found)| Some((member.id, found.end?))));
    let omitted = lines.drain(..lines.len().saturating_sub(limit)).len()
        + answers.iter().map(|(_, found)| found.omitted).sum::<usize>();
    let more = answers.iter().any(|(_, found)| found.has_more || !found.lines.is_empty());
    let dropped = answers.iter().flat_map(|(member, found)| {
        found.losses.iter().map(|loss| Dropped::new(Kind::Lines, &member.name, *loss))
    });
    let place =
        |(node, at): (NodeId, Position)| format!("{:x}-{:x}-{:x}", node.0, at.segment, at.offset);
    Logs {
        lines,
        next: Vec::from_iter(cursor.into_iter().map(place)).join("."),
        more,
        earlier: omitted > 0,
        omitted,
        ended,
        dropped: dropped.collect(),
        missing_nodes,
    }
}

fn read_cursor(text: &str) -> Option<Cursor> {
    let place = |text: &str| {
        let numbers = text.split('-').map(|number| u64::from_str_radix(number, 16).ok());
        let [node, segment, offset] = numbers.collect::<Option<Vec<_>>>()?.try_into().ok()?;
        Some((NodeId(node.try_into().ok()?), Position { segment, offset }))
    };
    text.split_terminator('.').map(place).collect()
}
