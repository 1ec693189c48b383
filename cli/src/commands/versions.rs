//! `deploy`, `workflows`, `rollback` and `delete`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use reqwest::Method;
use serde_json::Value;

use super::answer;
use super::table::{ListArguments, text, warn};
use crate::client::ConnectionArguments;
use crate::progress;

#[derive(clap::Args)]
pub struct DeployArguments {
    /// The workflow's folder
    dir: PathBuf,
    #[command(flatten)]
    connection: ConnectionArguments,
}

#[derive(clap::Args)]
pub struct NameArguments {
    /// The workflow's name
    name: String,
    #[command(flatten)]
    connection: ConnectionArguments,
}

#[derive(clap::Args)]
pub struct DeleteArguments {
    /// The workflow's name
    name: String,
    /// Do not ask first; without a terminal it never does
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn deploy(DeployArguments { dir, connection }: DeployArguments) -> Result<()> {
    let (workflow, pack) = crate::folder::pack(&dir)?;
    switch(connection, Method::PUT, &["workflows", &workflow.name], pack.into_bytes()).await
}

pub async fn rollback(NameArguments { name, connection }: NameArguments) -> Result<()> {
    switch(connection, Method::POST, &["workflows", &name, "rollback"], Vec::new()).await
}

async fn switch(
    connection: ConnectionArguments,
    method: Method,
    path: &[&str],
    body: Vec<u8>,
) -> Result<()> {
    let client = connection.client()?;
    let active = progress::during(client.call(method, path, body), async || {
        "starting it on the nodes".to_owned()
    })
    .await?;
    warn(&active);
    let unchanged = if active["changed"] == false { " (unchanged)" } else { "" };
    answer(format_args!("{} {}{unchanged}", text(&active["name"]), text(&active["version"])))
}

pub async fn list(arguments: ListArguments) -> Result<()> {
    let row = |workflow: &Value| ["name", "version", "deployed_at"].map(|key| text(&workflow[key]));
    arguments.show("workflows", ["NAME", "VERSION", "DEPLOYED"], row).await
}

pub async fn delete(DeleteArguments { name, yes, connection }: DeleteArguments) -> Result<()> {
    let client = connection.client()?;
    let question = format!("Delete the workflow `{name}` and all its versions?");
    ensure!(yes || progress::confirm(&question)?, "`{name}` is not deleted");
    client.delete(&["workflows", &name], None).await
}
