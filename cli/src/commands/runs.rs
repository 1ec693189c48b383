//! `runs`, `show`, `cancel` and `signal`.

use anyhow::Result;
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::table::{items, table, text};
use super::{Usage, answer, timeline};
use crate::client::{ConnectionArguments, OutputArguments, Run};
use crate::progress::{self, say};

const SHOWN_STEPS: u32 = 50;

#[derive(clap::Args)]
pub struct ListArguments {
    /// Only the runs of this workflow
    #[arg(long, value_name = "NAME")]
    workflow: Option<String>,
    /// Only those in this state
    #[arg(long, value_parser = ["queued", "running", "succeeded", "failed", "cancelled"])]
    status: Option<String>,
    /// Only those with this idempotency key
    #[arg(long)]
    key: Option<String>,
    /// Only the children of this run
    #[arg(long, value_name = "RUN")]
    parent: Option<String>,
    /// How many to list, up to 1000
    #[arg(long, value_name = "N", default_value_t = 50)]
    limit: u32,
    /// Go on from where an earlier list ended
    #[arg(long)]
    cursor: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

#[derive(clap::Args)]
pub struct ShowArguments {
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

#[derive(clap::Args)]
pub struct SignalArguments {
    /// The run's id
    run: String,
    /// The signal's name
    name: String,
    /// Its payload [default: {}]
    #[arg(allow_negative_numbers = true)]
    json: Option<String>,
    /// An idempotency key: a repeat with it is not delivered again
    #[arg(long)]
    key: Option<String>,
    #[command(flatten)]
    connection: ConnectionArguments,
}

#[derive(clap::Args)]
pub struct CancelArguments {
    /// The run's id
    run: String,
    /// Do not run its `finally` blocks, or wait for them
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn list(arguments: ListArguments) -> Result<()> {
    let ListArguments { workflow, status, key, parent, limit, cursor, json, connection } =
        arguments;
    let query = [
        ("workflow", workflow),
        ("status", status),
        ("key", key),
        ("parent", parent),
        ("cursor", cursor),
        ("limit", Some(limit.to_string())),
    ];
    let query: Vec<_> = query.into_iter().filter_map(|(name, text)| Some((name, text?))).collect();
    let page: Value = connection.client()?.about_runs(Method::GET, &[], &query).await?;
    for node in items(&page["missing_nodes"]) {
        say(format_args!("warning: node {} did not answer, so its runs are missing", text(node)));
    }
    if json {
        return answer(format_args!("{page:#}"));
    }
    let row = |run: &Value| {
        ["id", "workflow", "status", "created_at", "ended_at"].map(|field| text(&run[field]))
    };
    answer(table(
        ["RUN", "WORKFLOW", "STATUS", "CREATED", "ENDED"],
        items(&page["runs"]).iter().map(row),
    )?)?;
    page["next"].as_str().inspect(|next| say(format_args!("For older runs, add --cursor {next}")));
    Ok(())
}

pub async fn show(
    ShowArguments { run, wait, steps, output, json, connection }: ShowArguments,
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

pub async fn cancel(CancelArguments { run: id, force, connection }: CancelArguments) -> Result<()> {
    let (client, path, query) =
        (connection.client()?, [&*id, "cancel"], [("force", force.to_string())]);
    let run = client.about_runs(Method::POST, &path, &query);
    let run: Run = progress::during(run, async || format!("waiting for {id} to clean up")).await?;
    say(format_args!("Cancelled {}", run.id));
    Ok(())
}

pub async fn signal(
    SignalArguments { run, name, json, key, connection }: SignalArguments,
) -> Result<()> {
    levada_workflow::check_signal(&name).map_err(Usage)?;
    connection.client()?.signal(&run, &name, &json.unwrap_or_default(), key.as_deref()).await?;
    say(format_args!("Sent `{name}` to {run}"));
    Ok(())
}
