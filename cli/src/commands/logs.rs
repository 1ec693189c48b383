use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;

use super::table::{items, text};
use super::timeline::StepName;
use super::{answer_in_part, timeline};
use crate::client::ConnectionArguments;
use crate::progress::{escape_controls, say};

const POLL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Arguments {
    /// The run's id
    run: String,
    /// Go on until the run has ended
    #[arg(short, long)]
    follow: bool,
    /// Only what this step printed, or one item of it, such as count[3]
    #[arg(long, value_name = "ID", value_parser = StepName::parse)]
    step: Option<StepName>,
    /// Begin with the last N lines, at most 10000
    #[arg(long, value_name = "N")]
    tail: Option<u32>,
    /// Only what this redrive printed; 0 is the run before any redrive
    #[arg(long, value_name = "N")]
    redrive: Option<u32>,
    /// Print each line as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn execute(arguments: Arguments) -> Result<()> {
    let Arguments { run, follow, step, tail, redrive, json, connection } = arguments;
    let (client, mut warned_of) = (connection.client()?, HashSet::new());
    let mut query = vec![("cursor", String::new())];
    if let Some(step) = &step {
        query.push(("step", step.id.clone()));
        query.extend_from_slice(&step.query);
    }
    query.extend(redrive.map(|redrive| ("redrive", redrive.to_string())));
    query.extend(tail.map(|tail| ("tail", tail.to_string())));
    let (mut is_empty, mut dropped) = (true, Vec::new());
    loop {
        let page: Value = client.about_runs(Method::GET, &[&run, "logs"], &query).await?;
        for node in items(&page["missing_nodes"])
            .iter()
            .map(text)
            .filter(|node| warned_of.insert(node.clone()))
        {
            say(format_args!("warning: node {node} did not answer, so its lines may be missing"));
        }
        let show = |line: &Value| if json { line.to_string() } else { describe(line) };
        if let lines @ [_, ..] = items(&page["lines"])
            && !answer_in_part(Vec::from_iter(lines.iter().map(show)).join("\n"))?
        {
            return Ok(());
        }
        is_empty &= items(&page["lines"]).is_empty() && page["earlier"] != true;
        query.retain(|(name, _)| *name != "tail");
        query[0].1 = text(&page["next"]);
        dropped.extend(timeline::dropped(&page).filter(|why| warned_of.insert(why.clone())));
        // These come after the lines, where a long log does not scroll them out of sight.
        if page["more"] != true {
            dropped.drain(..).for_each(|why| say(format_args!("{why}")));
        }
        match page["more"] == true {
            true => {}
            false if follow && page["ended"] == false => tokio::time::sleep(POLL).await,
            false => break,
        }
    }
    if let Some(StepName { text: step, .. }) = step.filter(|_| is_empty && warned_of.is_empty()) {
        say(format_args!(
            "Nothing that `{step}` printed is on record. If you expected lines, check its name with `levada show {run}`"
        ));
    }
    Ok(())
}

fn describe(line: &Value) -> String {
    let [at, node, said] = ["at", "node", "text"].map(|field| text(&line[field]));
    format!("{at} {node} {} | {}", timeline::name(line), escape_controls(&said))
}
