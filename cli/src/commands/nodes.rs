//! `nodes` and `drain`.

use anyhow::{Result, ensure};
use reqwest::Method;

use super::table::{ListArguments, items, size, text};
use crate::client::ConnectionArguments;
use crate::progress;

#[derive(clap::Args)]
pub struct DrainArguments {
    /// The node's name
    node: String,
    /// Then remove it from the cluster for good
    #[arg(long)]
    remove: bool,
    /// Let a drained node take work again
    #[arg(long, conflicts_with = "remove")]
    undo: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn list(arguments: ListArguments) -> Result<()> {
    let head = ["NAME", "STATUS", "URL", "CORES", "SLOTS", "MEMORY", "QUOTA"];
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
        ]
    };
    arguments.show("nodes", head, row).await
}

pub async fn drain(
    DrainArguments { node, remove, undo, connection }: DrainArguments,
) -> Result<()> {
    let (client, path) = (connection.client()?, ["nodes", &node, "drain"]);
    let work = async {
        if undo {
            return client.call(Method::DELETE, &path, "").await.map(|_| "takes work again");
        }
        let nodes = client.call(Method::GET, &path[..1], "").await?;
        let was_down = items(&nodes["nodes"])
            .iter()
            .any(|known| known["name"] == *node && known["status"] == "down");
        loop {
            let answer = client.call(Method::POST, &path, "").await?;
            ensure!(
                was_down || answer["up"] == true,
                "{node} went down before it was drained, and may still be home to runs; start it, and drain it again"
            );
            if answer["drained"] == true {
                break;
            }
        }
        match remove {
            true => client.call(Method::DELETE, &path[..2], "").await.map(|_| "is removed"),
            false => Ok("is drained"),
        }
    };
    let state =
        progress::during(work, async || format!("waiting for the work on {node} to move or end"))
            .await?;
    progress::say(format_args!("{node} {state}"));
    Ok(())
}
