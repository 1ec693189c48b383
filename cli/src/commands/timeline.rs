//! A run's steps as a table, each with a bar.

mod step_name;

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

pub use self::step_name::StepName;
use super::table::{items, size, table, text};

const BAR_WIDTH: f64 = 24.0;
const PARTS: [(&str, char); 3] =
    [("queue_seconds", '.'), ("cold_start_seconds", '~'), ("run_seconds", '#')];
const MESSAGE_CHARS: usize = 60;

/// Draws the timeline from an answer of the route `steps`.
pub fn draw(answer: &Value) -> Result<String> {
    let steps = items(&answer["steps"]);
    let start = |step: &Value| step["start_seconds"].as_f64().unwrap_or(0.0);
    let lengths = |step: &Value| PARTS.map(|(field, _)| step[field].as_f64().unwrap_or(0.0));
    let whole = steps
        .iter()
        .map(|step| start(step) + lengths(step).iter().sum::<f64>())
        .fold(1e-6, f64::max);
    let row = |step: &Value| {
        let ([queue, cold, run], mark) =
            (lengths(step).map(seconds), if step["critical"] == true { '*' } else { ' ' });
        let bytes = |field: &str| {
            if step[field].as_u64() > Some(0) { size(&step[field]) } else { "-".into() }
        };
        [
            format!("{mark} {}", name(step)),
            text(&step["node"]),
            seconds(start(step)),
            queue,
            cold,
            run,
            bytes("peak_bytes"),
            bytes("input_bytes"),
            bytes("output_bytes"),
            bar(start(step) / whole, lengths(step).map(|length| length / whole)) + &state(step),
        ]
    };
    let head = ["  STEP", "NODE", "START", "QUEUE", "COLD", "RUN", "PEAK", "IN", "OUT", "TIMELINE"];
    let mut out = table(head, steps.iter().map(row))?
        + "\n\n* critical path   . queued   ~ cold start   # running";
    if let Some(more @ 1..) = answer["omitted"].as_u64() {
        out += &format!("\n{more} more are on record; --steps N shows N of them");
    }
    Ok(out)
}

/// Returns a warning for each reason that steps or lines are missing from an answer.
pub fn dropped(answer: &Value) -> impl Iterator<Item = String> {
    items(&answer["dropped"]).iter().map(|why| format!("warning: {}", text(&why["message"])))
}

/// Returns the name of an attempt, from its record or from a line that it printed, such as
/// `count[3] #2` or `count[3] (redrive 1)`.
pub fn name(attempt: &Value) -> String {
    let mut name = text(&attempt["step"]);
    name.extend(items(&attempt["items"]).iter().map(|item| format!("[{item}]")));
    name.extend(items(&attempt["turns"]).iter().map(|turn| format!("({turn})")));
    name.extend(
        attempt["attempt"]
            .as_u64()
            .filter(|number| *number > 1)
            .map(|number| format!(" #{number}")),
    );
    if let Some(redrive @ 1..) = attempt["redrive"].as_u64() {
        name += &format!(" (redrive {redrive})");
    }
    name
}

fn state(step: &Value) -> String {
    let (error, status) = (&step["error"], text(&step["status"]));
    match &*status {
        "succeeded" => String::new(),
        "failed" => {
            let class = error["type"].as_str().or(error["kind"].as_str()).unwrap_or_default();
            let said = format!("{class}: {}", text(&error["message"]));
            let plain = said.chars().map(|c| if c.is_control() { ' ' } else { c });
            format!(" failed, {}", String::from_iter(plain.take(MESSAGE_CHARS)))
        }
        _ if step["kind"] == "wait" => {
            format!(" {status}, for the signal `{}`", text(&step["target"]).escape_debug())
        }
        _ => format!(" {status}"),
    }
}

/// Draws a step's bar from fractions of the whole width. The shortest step still gets one
/// character.
fn bar(start: f64, lengths: [f64; 3]) -> String {
    let column = |share: f64| (share * BAR_WIDTH).round() as usize;
    let parts = lengths.into_iter().zip(PARTS).filter(|(length, _)| *length > 0.0);
    let (first, mut end) = (column(start).min(BAR_WIDTH as usize - 1), start);
    let mut bar = vec![' '; first];
    for (length, (_, symbol)) in parts {
        end += length;
        bar.resize(column(end).max(bar.len()), symbol);
    }
    bar.resize(bar.len().max(first + 1), '#');
    bar.resize(BAR_WIDTH as usize, ' ');
    format!("|{}|", String::from_iter(bar))
}

pub fn seconds(seconds: f64) -> String {
    match seconds {
        ..=0.0 => "-".into(),
        ..1e-3 => format!("{:.0} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        ..120.0 => format!("{seconds:.2} s"),
        _ => humantime::format_duration(Duration::from_secs(seconds as u64)).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_has_its_parts_in_order_and_is_never_empty() {
        assert_eq!(bar(0.25, [0.125, 0.25, 0.25]), "|      ...~~~~~~######   |");
        assert_eq!(bar(1.0, [0.0; 3]), "|                       #|");
    }
}
