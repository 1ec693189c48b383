//! `show`.

use anyhow::Result;
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::table::{items, text};
use super::{Usage, answer, timeline};
use crate::client::{ConnectionArguments, OutputArguments, Run};
use crate::progress::say;

const SHOWN_STEPS: u32 = 50;

#[derive(clap::Args)]
pub struct Arguments {
    /// The run's id
    run: String,
    /// Wait for its end
    #[arg(long)]
    wait: bool,
    /// The most steps to show; failures and the critical path come first [default: 50, or 10000 as JSON]
    #[arg(long, value_name = "N")]
    steps: Option<u32>,
    #[command(flatten)]
    output: OutputArguments,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn execute(
    Arguments { run, wait, steps, output, json, connection }: Arguments,
) -> Result<()> {
    let client = connection.client()?;
    output.prepare()?;
    let mut fields: Value =
        client.about_runs(Method::GET, &[&run], &[("wait", wait.to_string())]).await?;
    let run = Run::deserialize(&fields)?;
    output.save_bytes(&client, &run).await?;
    let limit = steps.or((!json).then_some(SHOWN_STEPS)).map(|limit| ("limit", limit.to_string()));
    let steps = match client.about_runs(Method::GET, &[&run.id, "steps"], limit.as_slice()).await {
        Ok(steps) => steps,
        Err(error) if error.is::<Usage>() => return Err(error),
        // A token that may start runs may not read their steps.
        Err(error) => {
            say(format_args!("warning: its steps cannot be shown: {error:#}"));
            Value::Null
        }
    };
    for node in items(&steps["missing_nodes"]) {
        say(format_args!(
            "warning: node {} did not answer, so its steps may be missing",
            text(node)
        ));
    }
    if json {
        for field in ["steps", "omitted", "truncated", "dropped", "missing_nodes"] {
            fields[field] = steps[field].clone();
        }
        return answer(format_args!("{fields:#}"));
    }
    let named = ["id", "workflow", "version", "key", "parent", "status", "created_at", "ended_at"]
        .into_iter();
    let given = named.filter(|name| !fields[name].is_null());
    let mut lines: Vec<String> = given
        .map(|name| format!("{:10}{}", name.trim_end_matches("_at"), text(&fields[name])))
        .collect();
    if fields["redrives"].as_u64() > Some(0) {
        lines.push(format!("redrives  {}", fields["redrives"]));
    }
    if let Some(seconds) = fields["duration_seconds"].as_f64() {
        lines.push(format!("took      {}", timeline::seconds(seconds)));
    }
    match run.error {
        Some(error) => lines.push(format!("error     {error}")),
        None if fields["ended_at"].is_null() => {}
        None => lines.push(format!("output    {:#}", fields["output"])),
    }
    if !items(&steps["steps"]).is_empty() {
        lines.push(format!("\n{}", timeline::draw(&steps)?));
    }
    lines.extend(timeline::dropped(&steps));
    answer(lines.join("\n"))
}
