use std::fmt::Write;
use std::time::Duration;

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;
use tokio::time::timeout;

use super::table::{items, size, table, text, warn};
use crate::client::ConnectionArguments;

#[derive(clap::Args)]
pub struct Arguments {
    /// The workflow's name
    name: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print Graphviz
    #[arg(long, conflicts_with = "json")]
    dot: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn execute(Arguments { name, json, dot, connection }: Arguments) -> Result<()> {
    let client = connection.client()?;
    let mut plan = client.call(Method::GET, &["workflows", &name, "plan"], "").await?;
    // Only the controller knows the memory figures, and the plan is worth showing without them.
    let memory = ["workflows", &name, "memory"];
    if let Ok(Ok(mut memory)) =
        timeout(Duration::from_secs(2), client.call(Method::GET, &memory, "")).await
    {
        plan["functions"] = memory["functions"].take();
    }
    warn(&plan);
    super::answer(match (json, dot) {
        (true, _) => format!("{plan:#}"),
        (_, true) => graphviz(&name, &plan)?,
        _ => prose(&name, &plan)?,
    })
}

fn prose(name: &str, plan: &Value) -> Result<String> {
    let [version, revision, strategy, reason] =
        ["version", "revision", "strategy", "reason"].map(|key| text(&plan[key]));
    let groups =
        items(&plan["groups"]).iter().map(|group| [nodes_of(group), text(&group["steps"])]);
    let mut out = format!(
        "{name} {version}, plan {revision} ({strategy}): {reason}\n\n{}",
        table(["NODES", "STEPS"], groups)?
    );
    if let Some(seconds) = plan["estimated_seconds"].as_f64() {
        let path: Vec<String> = items(&plan["critical_path"]).iter().map(text).collect();
        write!(out, "\n\nCritical path, about {:.1} ms: {}", seconds * 1e3, path.join(" -> "))?;
    }
    if let edges @ [_, ..] = items(&plan["edges"]) {
        let row = |edge: &Value| {
            let (ends, merged) = (
                format!("{} -> {}", text(&edge["from"]), text(&edge["to"])),
                edge["merged"] == true,
            );
            [
                ends,
                size(&edge["bytes"]),
                if merged { "yes" } else { "no" }.to_owned(),
                text(&edge["why"]),
            ]
        };
        write!(out, "\n\n{}", table(["EDGE", "A RUN", "MERGED", "WHY"], edges.iter().map(row))?)?;
    }
    let measured: Vec<&Value> =
        items(&plan["functions"]).iter().filter(|f| !f["peak_bytes"].is_null()).collect();
    if !measured.is_empty() {
        let row = |function: &Value| {
            let suggested =
                format!("memory: {}Mi", function["suggested_bytes"].as_u64().unwrap_or(0) >> 20);
            [
                text(&function["name"]),
                size(&function["memory_bytes"]),
                size(&function["peak_bytes"]),
                size(&function["counted_bytes"]),
                suggested,
            ]
        };
        write!(
            out,
            "\n\n{}",
            table(
                ["FUNCTION", "ASKED", "PEAK", "COUNTS FOR", "SUGGESTED"],
                measured.into_iter().map(row)
            )?
        )?;
    }
    for function in items(&plan["functions"]) {
        if let Some(calls) = function["suggested_calls_per_instance"].as_u64() {
            let name = text(&function["name"]);
            write!(
                out,
                "\n\n`{name}` mostly waits. If its calls can share a process, try `calls_per_instance: {calls}`"
            )?;
        }
    }
    Ok(out)
}

/// Renders a plan as DOT. Names are quoted as in JSON, which suits DOT too.
fn graphviz(name: &str, plan: &Value) -> Result<String> {
    let mut out = format!("digraph {} {{\n  node [shape=box];\n", Value::from(name));
    let path = items(&plan["critical_path"]);
    for (number, group) in items(&plan["groups"]).iter().enumerate() {
        writeln!(
            out,
            "  subgraph cluster_{number} {{\n    label={};",
            Value::from(nodes_of(group))
        )?;
        for step in items(&group["steps"]) {
            writeln!(out, "    {step}{};", if path.contains(step) { " [penwidth=3]" } else { "" })?;
        }
        out.push_str("  }\n");
    }
    for edge in items(&plan["edges"]) {
        let label = Value::from(format!("{}\n{}", size(&edge["bytes"]), text(&edge["why"])));
        let style = if edge["merged"] == true { "solid" } else { "dashed" };
        writeln!(out, "  {} -> {} [label={label}, style={style}];", edge["from"], edge["to"])?;
    }
    Ok(out + "}")
}

fn nodes_of(group: &Value) -> String {
    text(&group["nodes"]) + if group["spread"] == true { " (spread)" } else { "" }
}
