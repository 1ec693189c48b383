//! `runs`, `cancel` and `signal`.

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;

use super::bulk::Bulk;
use super::filters::Filters;
use super::table::{items, table, text};
use super::{Usage, answer};
use crate::client::{ConnectionArguments, Run};
use crate::progress::{self, say};

#[derive(clap::Args)]
pub struct ListArguments {
    #[command(flatten)]
    filters: Filters,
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
    /// The run's id; or give filters, to cancel all queued and running runs that pass them
    #[arg(conflicts_with_all = ["filters", "dry_run", "json"])]
    run: Option<String>,
    /// Do not run its `finally` blocks, or wait for them
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    filters: Filters,
    /// With filters, list the runs and change nothing
    #[arg(long)]
    dry_run: bool,
    /// With filters, do not ask first
    #[arg(long, short)]
    yes: bool,
    /// With filters, print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn list(arguments: ListArguments) -> Result<()> {
    let ListArguments { filters, cursor, json, connection } = arguments;
    let query = [filters.query(), vec![("cursor", cursor)]].concat();
    let page = connection.client()?.call_agent(Method::GET, &["runs"], &query, "").await?;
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

pub async fn cancel(arguments: CancelArguments) -> Result<()> {
    let CancelArguments { run, force, filters, dry_run, yes, json, connection } = arguments;
    let Some(id) = run else {
        let how = vec![("force", Some(force.to_string()))];
        let bulk = Bulk { verb: "cancel", done: "cancelled", how, filters, dry_run, yes, json };
        return bulk.execute(connection).await;
    };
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
