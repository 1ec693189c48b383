//! `nodes` and `drain`.

use anyhow::{Result, ensure};
use reqwest::Method;

use super::table::{ListArguments, items, size, table, text};
use crate::client::{Client, ConnectionArguments};
use crate::progress;

#[derive(clap::Args)]
pub struct DrainArguments {
    /// The node's name
    node: String,
    /// Then remove it from the cluster for good, unless that would lose runs
    #[arg(long)]
    remove: bool,
    /// Remove it now, even if it is down or has runs that are unfinished or can be redriven
    #[arg(long, requires = "remove", conflicts_with = "undo")]
    lose_runs: bool,
    /// Let a drained node take work again
    #[arg(long, conflicts_with = "remove")]
    undo: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn list(arguments: ListArguments) -> Result<()> {
    let head = ["NAME", "STATUS", "URL", "CORES", "SLOTS", "MEMORY", "QUOTA", "GAINED"];
    let row = |node: &serde_json::Value| {
        let [name, status, url, cores, slots] =
            ["name", "status", "url", "cores", "slots"].map(|key| text(&node[key]));
        [
            name,
            status,
            url,
            cores,
            slots,
            size(&node["memory_bytes"]),
            size(&node["store_quota_bytes"]),
            size(&node["gained_bytes"]),
        ]
    };
    arguments.show_with("nodes", head, row, |list| Ok(offers(list)? + &shared_parts(list)?)).await
}

/// Describes the labels, devices and volumes of the nodes that have any.
fn offers(list: &serde_json::Value) -> Result<String> {
    let pairs = |map: &serde_json::Value| {
        let entries = map.as_object().into_iter().flatten();
        Vec::from_iter(entries.map(|(name, value)| format!("{name}={}", text(value)))).join(", ")
    };
    let rows = items(&list["nodes"]).iter().map(|node| {
        let volumes = Vec::from_iter(items(&node["volumes"]).iter().map(text)).join(", ");
        [text(&node["name"]), pairs(&node["labels"]), pairs(&node["devices"]), volumes]
    });
    let rows = Vec::from_iter(rows.filter(|row| row[1..].iter().any(|cell| !cell.is_empty())));
    if rows.is_empty() {
        return Ok(String::new());
    }
    Ok(format!("\n\n{}", table(["NAME", "LABELS", "DEVICES", "VOLUMES"], rows.into_iter())?))
}

/// Describes the controllers, the database and the takeovers, if the cluster has a database.
fn shared_parts(list: &serde_json::Value) -> Result<String> {
    let database = &list["database"];
    if database.is_null() {
        return Ok(String::new());
    }
    let controllers =
        items(&list["controllers"]).iter().map(|it| ["url", "status"].map(|key| text(&it[key])));
    let mut parts = vec![table(["CONTROLLER", "STATUS"], controllers)?];
    let moving = Some(&database["moving_in"]).filter(|nodes| !items(nodes).is_empty());
    let status = moving.map_or("has all runs".into(), |nodes| {
        format!("waits for the journals of {}", text(nodes))
    });
    parts.push(table(["DATABASE", "STATUS"], [[text(&database["server"]), status]].into_iter())?);
    if let takeovers @ [_, ..] = items(&database["takeovers"]) {
        let rows = takeovers.iter().map(|it| ["at", "from", "runs"].map(|key| text(&it[key])));
        parts.push(table(["TAKEOVER", "FROM", "RUNS"], rows)?);
    }
    Ok(format!("\n\n{}", parts.join("\n\n")))
}

pub async fn drain(
    DrainArguments { node, remove, lose_runs, undo, connection }: DrainArguments,
) -> Result<()> {
    let client = connection.client()?;
    let work = async {
        if undo {
            return client
                .delete(&["nodes", &node, "drain"], None)
                .await
                .map(|()| "takes work again");
        }
        if !lose_runs {
            let nodes = client.call(Method::GET, &["nodes"], "").await?;
            let is_down = items(&nodes["nodes"])
                .iter()
                .any(|known| known["name"] == *node && known["status"] == "down");
            ensure!(
                !is_down || remove,
                "{node} is down, so it cannot be drained, and may still be home to runs; start its agent, and drain it again"
            );
            // The controller knows whether a node was drained before it went down.
            if !is_down {
                wait_until_drained(&client, &node).await?;
            }
        }
        if !remove {
            return Ok("is drained");
        }
        let query = lose_runs.then_some("lose_runs=true");
        client.delete(&["nodes", &node], query).await.map(|()| "is removed")
    };
    let state = progress::during(work, async || format!("draining {node}")).await?;
    progress::say(format_args!("{node} {state}"));
    Ok(())
}

/// Says what the node waits for, whenever that changes.
async fn wait_until_drained(client: &Client, node: &str) -> Result<()> {
    let mut reported = Vec::new();
    loop {
        let answer = client.call(Method::POST, &["nodes", node, "drain"], "").await?;
        if answer["drained"] == true {
            return Ok(());
        }
        ensure!(
            answer["up"] == true,
            "{node} went down before it was drained, and may still be home to runs; start it, and drain it again"
        );
        let obstacles: Vec<String> = items(&answer["waiting_for"]).iter().map(text).collect();
        for obstacle in obstacles.iter().filter(|obstacle| !reported.contains(*obstacle)) {
            progress::say(format_args!("{node} is waiting for {obstacle}"));
        }
        reported = obstacles;
    }
}
