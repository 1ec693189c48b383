//! `runs`, `cancel` and `signal`.

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;

use super::table::{items, table, text};
use super::{Usage, answer};
use crate::client::{ConnectionArguments, Run};
use crate::progress::{self, say};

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
