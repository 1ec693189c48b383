//! `audit`.

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;

use super::answer;
use super::table::{items, table, text};
use crate::client::ConnectionArguments;
use crate::progress::say;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only the changes of this last while, such as 7d
    #[arg(long, value_name = "DURATION")]
    since: Option<String>,
    /// How many to list, up to 100000 [default: 1000]
    #[arg(long, value_name = "N")]
    limit: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn execute(Arguments { since, limit, json, connection }: Arguments) -> Result<()> {
    let query = [("since", since), ("limit", limit)];
    let log = connection.client()?.call_with(Method::GET, &["audit"], &query, "").await?;
    if json {
        return answer(format_args!("{log:#}"));
    }
    let row = |entry: &Value| {
        let name = entry["token_name"].as_str().map(|name| format!(" ({name})"));
        let token = text(&entry["token_id"]) + &name.unwrap_or_default();
        [text(&entry["at"]), token, text(&entry["action"]), text(&entry["target"])]
    };
    answer(table(["TIME", "TOKEN", "ACTION", "TARGET"], items(&log["entries"]).iter().map(row))?)?;
    if log["more"] == true {
        say("There are older changes; raise --limit to see them");
    }
    Ok(())
}
