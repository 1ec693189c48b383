//! Lists, as aligned columns or as the API's JSON.

use std::io::Write;

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;

use super::answer;
use crate::client::ConnectionArguments;
use crate::progress::say;

#[derive(clap::Args)]
pub struct ListArguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

impl ListArguments {
    /// Shows the list that the route `/v1/{name}` has under `name`.
    pub async fn show<const N: usize>(
        self,
        name: &str,
        head: [&str; N],
        row: impl Fn(&Value) -> [String; N],
    ) -> Result<()> {
        self.show_with(name, head, row, |_| Ok(String::new())).await
    }

    /// Does the same as `show`, with `below` after the table.
    pub async fn show_with<const N: usize>(
        self,
        name: &str,
        head: [&str; N],
        row: impl Fn(&Value) -> [String; N],
        below: fn(&Value) -> Result<String>,
    ) -> Result<()> {
        let list = self.connection.client()?.call(Method::GET, &[name], "").await?;
        warn(&list);
        answer(if self.json {
            format!("{list:#}")
        } else {
            table(head, items(&list[name]).iter().map(row))? + &below(&list)?
        })
    }
}

pub fn table<const N: usize>(
    head: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Result<String> {
    let mut columns = tabwriter::TabWriter::new(Vec::new());
    write!(columns, "{}", head.join("\t"))?;
    rows.into_iter().try_for_each(|row| write!(columns, "\n{}", row.join("\t")))?;
    Ok(String::from_utf8(columns.into_inner()?)?)
}

pub fn warn(answer: &Value) {
    items(&answer["warnings"])
        .iter()
        .for_each(|warning| say(format_args!("warning: {}", text(warning))));
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

pub fn size(bytes: &Value) -> String {
    indicatif::HumanBytes(bytes.as_u64().unwrap_or(0)).to_string()
}
