//! `schedules`, and its `pause`, `resume` and `backfill`.

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;

use super::answer;
use super::table::{items, table, text, warn};
use crate::client::ConnectionArguments;
use crate::progress::say;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// Only the schedules of this workflow
    #[arg(long, value_name = "NAME")]
    workflow: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Skip a workflow's firings until it is resumed
    Pause(NameArguments),
    /// Let a workflow's schedules fire again, from their next firing on
    Resume(NameArguments),
    /// Start a run for each past firing that has none
    Backfill(BackfillArguments),
}

#[derive(clap::Args)]
struct NameArguments {
    /// The workflow's name
    name: String,
    #[command(flatten)]
    connection: ConnectionArguments,
}

#[derive(clap::Args)]
struct BackfillArguments {
    /// The workflow's name
    name: String,
    /// The start of the range, included: an RFC 3339 time, a date, or a duration ago such as 7d
    #[arg(long, value_name = "TIME", required_unless_present = "cancel")]
    from: Option<String>,
    /// Its end, included too [default: now]
    #[arg(long, value_name = "TIME")]
    to: Option<String>,
    /// Only this one of the workflow's schedules
    #[arg(long, value_name = "ID")]
    schedule: Option<String>,
    /// List the firings, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Drop the firings of earlier backfills that have yet to start their runs
    #[arg(long, conflicts_with_all = ["from", "to", "schedule", "dry_run"])]
    cancel: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn execute(Arguments { command, workflow, json, connection }: Arguments) -> Result<()> {
    match command {
        None => list(workflow, json, connection).await,
        Some(Command::Pause(arguments)) => switch(arguments, "pause").await,
        Some(Command::Resume(arguments)) => switch(arguments, "resume").await,
        Some(Command::Backfill(arguments)) if arguments.cancel => cancel_backfill(arguments).await,
        Some(Command::Backfill(arguments)) => backfill(arguments).await,
    }
}

async fn list(workflow: Option<String>, json: bool, connection: ConnectionArguments) -> Result<()> {
    let query = [("workflow", workflow)];
    let list = connection.client()?.call_agent(Method::GET, &["schedules"], &query, "").await?;
    for node in items(&list["missing_nodes"]) {
        say(format_args!(
            "warning: node {} did not answer, so its schedules may not be firing",
            text(node)
        ));
    }
    if json {
        return answer(format_args!("{list:#}"));
    }
    let row = |schedule: &Value| {
        let [workflow, id, cron, zone, next, skipped] =
            ["workflow", "id", "cron", "timezone", "next_at", "skipped"]
                .map(|it| text(&schedule[it]));
        let [last, result, run] =
            ["scheduled_at", "status", "run"].map(|it| text(&schedule["last"][it]));
        let next = if schedule["paused"] == true { "paused".to_owned() } else { next };
        [workflow, id, cron, zone, next, last, result, run, skipped]
    };
    let head = ["WORKFLOW", "ID", "CRON", "TIMEZONE", "NEXT", "LAST", "RESULT", "RUN", "SKIPPED"];
    answer(table(head, items(&list["schedules"]).iter().map(row))?)?;
    for schedule in items(&list["schedules"]) {
        if let Some(count @ 1..) = schedule["backfilling"].as_u64() {
            let (workflow, id) = (text(&schedule["workflow"]), text(&schedule["id"]));
            say(format_args!("{workflow} {id} has {count} firing(s) of a backfill still to start"));
        }
    }
    Ok(())
}

async fn switch(NameArguments { name, connection }: NameArguments, verb: &str) -> Result<()> {
    let path = ["workflows", &name, "schedules", verb];
    let state = connection.client()?.call(Method::POST, &path, "").await?;
    warn(&state);
    say(match (state["changed"] == true, state["paused"] == true) {
        (true, true) => format!("Paused the schedules of {name}"),
        (true, false) => format!("Resumed the schedules of {name}"),
        (false, true) => format!("The schedules of {name} were paused already"),
        (false, false) => format!("The schedules of {name} were not paused"),
    });
    Ok(())
}

async fn backfill(arguments: BackfillArguments) -> Result<()> {
    let BackfillArguments { name, from, to, schedule, dry_run, json, connection, .. } = arguments;
    let query = [
        ("from", from),
        ("to", to),
        ("schedule", schedule),
        ("dry_run", Some(dry_run.to_string())),
    ];
    let path = ["workflows", &name, "schedules", "backfill"];
    let backfill = connection.client()?.call_agent(Method::POST, &path, &query, "").await?;
    warn(&backfill);
    if json {
        return answer(format_args!("{backfill:#}"));
    }
    let (firings, fate) =
        (items(&backfill["firings"]), if dry_run { "would start" } else { "will start" });
    let row = |firing: &Value| {
        let run = firing["run"].as_str().unwrap_or(fate).to_owned();
        [text(&firing["scheduled_at"]), text(&firing["schedule"]), run]
    };
    answer(table(["FIRING", "SCHEDULE", "RUN"], firings.iter().map(row))?)?;
    say(format_args!("{} of {} firing(s) {fate} a run", backfill["queued"], firings.len()));
    Ok(())
}

async fn cancel_backfill(
    BackfillArguments { name, json, connection, .. }: BackfillArguments,
) -> Result<()> {
    let path = ["workflows", &name, "schedules", "backfill"];
    let cancelled = connection.client()?.call_agent(Method::DELETE, &path, &[], "").await?;
    if json {
        return answer(format_args!("{cancelled:#}"));
    }
    say(format_args!("Dropped {} firing(s); the runs that have begun go on", cancelled["dropped"]));
    Ok(())
}
