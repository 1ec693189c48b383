//! `redrive`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::bulk::Bulk;
use super::filters::Filters;
use super::table::{items, text};
use super::{Usage, answer};
use crate::client::{Client, ConnectionArguments, OutputArguments, Run};
use crate::progress::{self, say};

/// The most steps that one line names.
const NAMED_STEPS: usize = 20;

#[derive(clap::Args)]
#[command(mut_arg("save", |save| save.conflicts_with("filters")))]
pub struct Arguments {
    /// The run's id; or give filters, to redrive all failed runs that pass them without waiting
    #[arg(conflicts_with = "filters")]
    run: Option<String>,
    #[command(flatten)]
    filters: Filters,
    /// Go on with the workflow's active version, in place of the run's own
    #[arg(long)]
    latest: bool,
    /// Do this step again, and all that follows it
    #[arg(long, value_name = "STEP")]
    from: Option<String>,
    /// Change nothing, and say what would be kept
    #[arg(long, conflicts_with_all = ["save", "detach"])]
    dry_run: bool,
    /// Do not ask before redriving by filters, or before a new version repeats finished calls
    #[arg(long, short)]
    yes: bool,
    /// With --dry-run or filters, print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    output: OutputArguments,
    /// Print the run's id, and do not wait for it
    #[arg(long, conflicts_with = "save")]
    detach: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

#[derive(Deserialize)]
struct Preview {
    version: String,
    kept: BTreeMap<String, u64>,
    dropped: BTreeMap<String, u64>,
}

impl Preview {
    fn describe(&self) -> String {
        let mut lines =
            vec![format!("version   {}", self.version), format!("keeps     {}", list(&self.kept))];
        lines.extend((!self.dropped.is_empty()).then(|| {
            format!(
                "drops     {}; these have finished, and run again if they are reached",
                list(&self.dropped)
            )
        }));
        lines.join("\n")
    }
}

/// Lists steps with their counts, such as `fetch, load (200)`.
fn list(counts: &BTreeMap<String, u64>) -> String {
    let named = counts.iter().take(NAMED_STEPS).map(|(step, count)| match count {
        1 => step.clone(),
        _ => format!("{step} ({count})"),
    });
    let named = Vec::from_iter(named).join(", ");
    match counts.len() {
        0 => "no finished step".to_owned(),
        1..=NAMED_STEPS => named,
        all => format!("{named}, and {} more steps", all - NAMED_STEPS),
    }
}

/// Names the calls that the run's end cut short. A token that may not read steps gets no warning.
async fn warn_of_cancelled_calls(client: &Client, id: &str) {
    let steps: Value =
        client.about_runs(Method::GET, &[id, "steps"], &[]).await.unwrap_or_default();
    let steps = items(&steps["steps"]);
    let is_last_drive =
        |step: &&Value| steps.last().is_some_and(|it| it["redrive"] == step["redrive"]);
    let mut counts = BTreeMap::new();
    for step in steps.iter().filter(is_last_drive) {
        if step["kind"] == "call" && step["status"] == "cancelled" {
            *counts.entry(text(&step["step"])).or_default() += 1;
        }
    }
    if !counts.is_empty() {
        say(format_args!(
            "note: these calls were cancelled, and run again, though some may have had their effect: {}",
            list(&counts)
        ));
    }
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let Arguments { run, filters, latest, from, dry_run, yes, json, output, detach, connection } =
        arguments;
    let Some(id) = run else {
        let how = vec![("version", latest.then(|| "latest".to_owned())), ("from", from)];
        let bulk = Bulk { verb: "redrive", done: "redriven", how, filters, dry_run, yes, json };
        return bulk.execute(connection).await;
    };
    ensure!(
        dry_run || !json,
        Usage("--json needs --dry-run; a run's output is JSON anyway".into())
    );
    let (client, path) = (connection.client()?, [&*id, "redrive"]);
    output.prepare()?;
    let query = |latest: bool, last: (&'static str, bool)| {
        let version = latest.then(|| ("version", "latest".to_owned()));
        let how = version.into_iter().chain(from.clone().map(|step| ("from", step)));
        Vec::from_iter(how.chain([(last.0, last.1.to_string())]))
    };
    let fields: Value =
        client.about_runs(Method::POST, &path, &query(latest, ("dry_run", true))).await?;
    let preview = Preview::deserialize(&fields)?;
    if dry_run {
        answer(if json { format!("{fields:#}") } else { preview.describe() })?;
        warn_of_cancelled_calls(&client, &id).await;
        return Ok(());
    }
    say(format_args!("{}", preview.describe()));
    warn_of_cancelled_calls(&client, &id).await;
    if latest && from.is_none() && !yes && !preview.dropped.is_empty() {
        let own: Preview =
            client.about_runs(Method::POST, &path, &query(false, ("dry_run", true))).await?;
        let question =
            "The new version keeps fewer finished calls than the run's own would. Go on?";
        ensure!(
            own.dropped == preview.dropped || progress::confirm(question)?,
            "{id} is not redriven"
        );
    }
    let query = query(latest, ("wait", !detach));
    let run = client.about_runs(Method::POST, &path, &query);
    let run: Run = progress::during(run, async || format!("running {id}")).await?;
    answer(if detach { run.id } else { output.collect(&client, run).await? })
}
