//! `show`.

mod values;

use anyhow::Result;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::table::{items, text};
use super::timeline::StepName;
use super::{Usage, answer, timeline};
use crate::client::{ConnectionArguments, OutputArguments, Run};
use crate::progress::{escape_controls, say};

const SHOWN_STEPS: u32 = 50;
const SHOWN_WAITS: usize = 10;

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
    /// Show its input, and nothing else
    #[arg(long, conflicts_with_all = ["step", "steps"])]
    input: bool,
    /// Show one step, such as load[3]: the arguments, result, error and trace of each attempt
    #[arg(long, value_name = "STEP", value_parser = StepName::parse, conflicts_with = "steps")]
    step: Option<StepName>,
    #[command(flatten)]
    output: OutputArguments,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn execute(
    Arguments { run, wait, steps, input, step, output, json, connection }: Arguments,
) -> Result<()> {
    let client = connection.client()?;
    output.prepare()?;
    if input || step.is_some() {
        if wait {
            let query = [("wait", "true".into()), ("output", "false".into())];
            client.about_runs::<Value>(Method::GET, &[&run], &query).await?;
        }
        return match step {
            Some(step) => values::show_step(&client, &run, &step, &output, json).await,
            None => values::show_input(&client, &run, &output, json).await,
        };
    }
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
    if fields["status"] == "queued" {
        lines.push(
            "waiting   for its turn under the workflow's `concurrency`, or to be recovered".into(),
        );
    }
    lines.extend(items(&fields["waiting_for"]).iter().take(SHOWN_WAITS).map(describe_wait));
    if let Some(more @ 1..) = items(&fields["waiting_for"]).len().checked_sub(SHOWN_WAITS) {
        lines.push(format!("          and {more} more, which --json lists"));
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
    let next = next_commands(&fields, &steps);
    if !next.is_empty() {
        let width = next.iter().map(|(command, _)| command.chars().count()).max().unwrap_or(0);
        lines.push(String::new());
        lines.extend(next.iter().map(|(command, why)| format!("{command:width$}  # {why}")));
    }
    answer(lines.join("\n"))
}

fn describe_wait(wait: &Value) -> String {
    let until = wait["until"].as_str().map(|until| format!(", until {until}")).unwrap_or_default();
    let signal = escape_controls(&text(&wait["signal"]));
    format!("waiting   for the signal `{signal}` in {}{until}", timeline::name(wait))
}

/// Returns what to type next about a run that waits or has failed, each with its purpose.
fn next_commands(run: &Value, steps: &Value) -> Vec<(String, &'static str)> {
    let (id, error) = (text(&run["id"]), &run["error"]);
    if let Some(signal) = run["waiting_for"][0]["signal"].as_str() {
        return vec![(format!("levada signal {id} {}", quoted(signal)), "let it go on")];
    } else if run["status"] != "failed" {
        return Vec::new();
    }
    let mut next = Vec::new();
    let is_to_blame = |step: &&Value| {
        step["status"] == "failed"
            && step["step"] == error["step"]
            && step["items"] == error["items"]
    };
    if let Some(step) = items(&steps["steps"]).iter().rfind(is_to_blame) {
        let place = json!({"step": step["step"], "items": step["items"], "turns": step["turns"]});
        let name = quoted(&timeline::name(&place));
        next.push((format!("levada show {id} --step {name}"), "what it was given"));
        if step["kind"] == "call" {
            let function = text(&step["target"]);
            next.push((format!("levada logs {id} --step {name}"), "what it printed"));
            let call = format!("levada call DIR {function} --from {id} --step {name} --pdb");
            next.push((call, "debug it, if it is Python"));
        }
    }
    next.push((format!("levada show {id} --input"), "the run's input"));
    if run["parent"].is_null() {
        next.push((format!("levada redrive {id} --latest"), "go on, once a fix is deployed"));
    } else {
        next.push((format!("levada show {}", text(&run["parent"])), "the run that started it"));
    }
    next
}

/// Quotes a word for a shell, if it needs that.
fn quoted(word: &str) -> String {
    match word.chars().all(|it| it.is_ascii_alphanumeric() || "_-.@".contains(it)) {
        true => word.to_owned(),
        false => format!("'{}'", escape_controls(word).replace('\'', r"'\''")),
    }
}
