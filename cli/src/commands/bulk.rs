//! `cancel` and `redrive` with filters in place of a run's id.

use std::io::{self, IsTerminal};

use anyhow::{Result, bail, ensure};
use reqwest::Method;
use serde_json::{Value, json};

use super::filters::{Filters, Query};
use super::table::{items, table, text};
use super::{Usage, answer};
use crate::client::ConnectionArguments;
use crate::progress::{self, say};

pub struct Bulk {
    /// `cancel` or `redrive`.
    pub verb: &'static str,
    /// The outcome of a run for which that worked.
    pub done: &'static str,
    /// The parameters that say how to do it.
    pub how: Query,
    pub filters: Filters,
    pub dry_run: bool,
    pub yes: bool,
    pub json: bool,
}

impl Bulk {
    pub async fn execute(self, connection: ConnectionArguments) -> Result<()> {
        let (verb, asks) = (self.verb, !self.dry_run && !self.yes);
        if self.filters.is_empty() {
            let filters = "--workflow, --status, --key, --parent, --since or --until";
            bail!(Usage(format!("say what to {verb}: give a run's id, or {filters}")));
        } else if asks && !io::stdin().is_terminal() {
            bail!(Usage(format!(
                "there is no terminal to ask on; add --yes to {verb} these runs, or --dry-run to list them"
            )));
        }
        let (client, path) = (connection.client()?, ["runs", verb]);
        let post = async |query: Query, body: String| {
            let query = [query, self.how.clone()].concat();
            let request = client.call_agent(Method::POST, &path, &query, &body);
            progress::during(request, async || "waiting for the runs' homes".to_owned()).await
        };
        let mut query = self.filters.query();
        query.push(("dry_run", Some((self.dry_run || asks).to_string())));
        let mut report = post(query, String::new()).await?;
        self.warn_of_what_is_left_out(&report);
        let count =
            items(&report["runs"]).iter().filter(|run| run["outcome"] == "selected").count();
        if asks && count > 0 {
            say(outcomes(&report)?);
            let question = format!("Go on, and {verb} {count} run(s)?");
            ensure!(progress::confirm(&question)?, "no run is {}", self.done);
            // This acts on the runs that were shown, whatever passes the filters by now.
            let mut acted = post(Query::new(), json!({"runs": report["runs"]}).to_string()).await?;
            report["runs"] = acted["runs"].take();
        }
        match (self.json, items(&report["runs"])) {
            (true, _) => answer(format_args!("{report:#}"))?,
            (false, []) => say(format_args!("No run to {verb} passes the filters")),
            (false, _) => answer(outcomes(&report)?)?,
        }
        if self.dry_run { Ok(()) } else { self.check_complete(&report) }
    }

    fn warn_of_what_is_left_out(&self, report: &Value) {
        for node in items(&report["missing_nodes"]) {
            say(format_args!(
                "warning: node {} did not answer, so its runs are left out",
                text(node)
            ));
        }
        if let Some(count @ 1..) = report["children"].as_u64() {
            say(format_args!("note: {count} child run(s) are left to their parents"));
        }
        if report["more"] == true && self.filters.limit.is_none() {
            say("warning: these are only the newest runs that pass the filters");
        }
    }

    /// Fails unless every run that was asked for has been dealt with.
    fn check_complete(&self, report: &Value) -> Result<()> {
        let (runs, done) = (items(&report["runs"]), self.done);
        let count = runs.iter().filter(|run| run["outcome"] == done).count();
        ensure!(
            count == runs.len(),
            "{} of {} run(s) are not {done}",
            runs.len() - count,
            runs.len()
        );
        let nodes = &report["missing_nodes"];
        ensure!(
            items(nodes).is_empty(),
            "no run on {} is {done}; run the command again once it answers",
            text(nodes)
        );
        let is_cut = report["more"] == true && self.filters.limit.is_none();
        ensure!(!is_cut, "{count} runs are {done}, and older ones are left; run the command again");
        Ok(())
    }
}

fn outcomes(report: &Value) -> Result<String> {
    let row = |run: &Value| {
        ["id", "workflow", "outcome", "detail"]
            .map(|field| progress::escape_controls(&text(&run[field])))
    };
    table(["RUN", "WORKFLOW", "OUTCOME", "DETAIL"], items(&report["runs"]).iter().map(row))
}
