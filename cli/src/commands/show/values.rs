//! `show --input` and `show --step`.

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;

use crate::client::{Client, OutputArguments};
use crate::commands::answer;
use crate::commands::table::{items, size, text};
use crate::commands::timeline::StepName;
use crate::progress::{escape_controls, say};

/// A value whose JSON is shorter than this stays on one line.
const ONE_LINE_BYTES: usize = 100;
const INDENT: &str = "             ";

pub async fn show_input(
    client: &Client,
    run: &str,
    output: &OutputArguments,
    json: bool,
) -> Result<()> {
    let query = [("describe", "true".to_owned())];
    let shown: Value = client.about_runs(Method::GET, &[run, "input"], &query).await?;
    output.save_value(client, "input", &shown).await?;
    if json {
        return answer(format_args!("{shown:#}"));
    }
    if shown["masked"] == true {
        say("Stars stand for a secret in this input");
    }
    answer(printable(&format!("{:#}", shown["value"])))
}

pub async fn show_step(
    client: &Client,
    run: &str,
    name: &StepName,
    output: &OutputArguments,
    json: bool,
) -> Result<()> {
    let step = name.attempts(client, run).await?;
    let attempts = items(&step["attempts"]);
    for field in ["arguments", "result"] {
        if let Some(last) = attempts.iter().rfind(|attempt| !attempt[field].is_null()) {
            output.save_value(client, field, &last[field]).await?;
        }
    }
    if json {
        return answer(format_args!("{step:#}"));
    }
    let mut paragraphs = Vec::new();
    if let Some(omitted @ 1..) = step["omitted"].as_u64() {
        paragraphs.push(format!("{omitted} earlier attempts are left out"));
    }
    for (index, attempt) in attempts.iter().enumerate() {
        let before = index.checked_sub(1).map(|before| &attempts[before]);
        paragraphs.push(describe(&name.text, attempt, before));
    }
    if attempts.is_empty() {
        paragraphs.push(format!("No attempt at `{}` is on record", name.text));
    }
    answer(paragraphs.join("\n\n"))
}

fn describe(name: &str, attempt: &Value, before: Option<&Value>) -> String {
    let [kind, status] = ["kind", "status"].map(|field| text(&attempt[field]));
    let mut heading = name.to_owned();
    heading.extend(attempt["attempt"].as_u64().map(|number| format!(" #{number}")));
    if let Some(redrive @ 1..) = attempt["redrive"].as_u64() {
        heading += &format!(" (redrive {redrive})");
    }
    heading += &match attempt["node"].as_str() {
        Some(node) => format!(" {status} on {node}"),
        None => format!(" {status}, by the run's records"),
    };
    let mut rows = Vec::from_iter(attempt["target"].as_str().map(|it| (&*kind, it.to_owned())));
    let (arguments, error) = (&attempt["arguments"], &attempt["error"]);
    if ["call", "workflow"].contains(&&*kind) {
        let is_same = |before: &Value| {
            arguments["complete"] == true
                && arguments["blobs"][0].is_null()
                && before["arguments"]["value"] == arguments["value"]
        };
        let said = if before.is_some_and(is_same) { "the same".into() } else { value(arguments) };
        rows.push(("arguments", said));
    }
    if status == "succeeded" && kind != "sleep" {
        rows.push(("result", value(&attempt["result"])));
    }
    if !error.is_null() {
        let class = error["type"].as_str().or(error["kind"].as_str()).unwrap_or_default();
        rows.push(("error", format!("{class}: {}", text(&error["message"]))));
        rows.extend((!error["data"].is_null()).then(|| ("data", error["data"].to_string())));
        rows.extend(error["trace"].as_str().map(|trace| ("trace", trace.trim_end().to_owned())));
    }
    let row = |(label, said): (&str, String)| {
        format!("\n  {label:11}{}", escape_controls(&said).replace('\n', &format!("\n{INDENT}")))
    };
    heading + &String::from_iter(rows.into_iter().map(row))
}

fn value(shown: &Value) -> String {
    if shown.is_null() {
        return "not on record".into();
    }
    let compact = shown["value"].to_string();
    let json =
        if compact.len() < ONE_LINE_BYTES { compact } else { format!("{:#}", shown["value"]) };
    let size = size(&shown["size"]);
    match (shown["complete"] == true, shown["url"].is_string()) {
        (true, _) => json,
        (false, true) => format!("{json}\n(a preview of {size}; --save DIR writes the whole)"),
        (false, false) => format!("{json}\n(a preview of {size}; the whole is not on record)"),
    }
}

/// Escapes the control characters that JSON allows in a string, and that a terminal would obey.
fn printable(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match character.is_control() && character != '\n' {
            true => escaped += &format!("\\u{:04x}", u32::from(character)),
            false => escaped.push(character),
        }
    }
    escaped
}
