use anyhow::Result;
use serde_json::{Value, json};

use super::table::table;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn execute(Arguments { json }: Arguments) -> Result<()> {
    let findings = levada_agent::doctor::examine().await.into_iter();
    let findings =
        findings.map(|(name, found)| (name, found.is_ok(), found.unwrap_or_else(|why| why)));
    if json {
        let checks =
            findings.map(|(name, ok, detail)| json!({"name": name, "ok": ok, "detail": detail}));
        return super::answer(format_args!("{:#}", json!({"checks": Value::from_iter(checks)})));
    }
    let rows = findings.map(|(name, ok, detail)| {
        [name.to_owned(), if ok { "yes" } else { "no" }.to_owned(), detail]
    });
    super::answer(table(["CHECK", "WORKS", "DETAIL"], rows)?)
}
