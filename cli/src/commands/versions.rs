//! `deploy`, `workflows`, `versions`, `rollback` and `delete`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use levada_workflow::Overrides;
use levada_workflow::pack::{self, IGNORE_FILE, Listing};
use reqwest::Method;
use serde_json::Value;

use super::table::{ListArguments, items, table, text, warn};
use super::{Usage, answer};
use crate::client::ConnectionArguments;
use crate::folder::Packed;
use crate::progress;

#[derive(clap::Args)]
pub struct DeployArguments {
    /// The workflow's folder
    dir: PathBuf,
    /// Deploy it under this name, in place of its own
    #[arg(long)]
    name: Option<String>,
    /// Set a variable for every function, over its own `env`
    #[arg(long, value_name = "KEY=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// List the files that it would send, and send nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

#[derive(clap::Args)]
pub struct VersionsArguments {
    /// The workflow's name
    name: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

#[derive(clap::Args)]
pub struct RollbackArguments {
    /// The workflow's name
    name: String,
    /// The version to go back to; all later ones are dropped [default: the one before]
    #[arg(long, value_name = "VERSION")]
    to: Option<String>,
    /// Fail unless this is the active version, so that a repeat does no harm
    #[arg(long, value_name = "VERSION")]
    from: Option<String>,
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

pub(super) fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
}

pub async fn deploy(arguments: DeployArguments) -> Result<()> {
    let DeployArguments { dir, name, env, dry_run, connection } = arguments;
    let overrides = Overrides { name, env: env.into_iter().collect() };
    overrides.check().map_err(Usage)?;
    let Packed { mut workflow, pack, listing, imported } = crate::folder::pack(&dir)?;
    crate::folder::warn_of(&workflow);
    overrides.apply_to(&mut workflow);
    let pack = pack.with_overrides(&overrides)?;
    for (link, target) in &listing.outside {
        let (link, target) = (link.display(), target.display());
        progress::say(format_args!(
            "note: the link {link} brings in {target}, from outside the folder"
        ));
    }
    refuse_credentials(imported.as_ref().map_or(&dir, |copy| copy.path()), &listing)?;
    if dry_run {
        let files = listing.files.iter().map(|(name, _)| name.display().to_string());
        let links = listing
            .links
            .iter()
            .map(|(name, to)| format!("{} -> {}", name.display(), to.display()));
        return BTreeSet::from_iter(files.chain(links)).into_iter().try_for_each(answer);
    }
    switch(connection, Method::PUT, &["workflows", &workflow.name], &[], pack.into_bytes()).await
}

fn refuse_credentials(dir: &Path, listing: &Listing) -> Result<()> {
    let found = pack::credentials(dir, listing)?;
    let Some(first) = found.first().and_then(|name| name.file_name()).map(|name| name.display())
    else {
        return Ok(());
    };
    let names = String::from_iter(found.iter().map(|name| format!("\n  {}", name.display())));
    Err(Usage(format!(
        "nothing is deployed, as these files look like credentials, which every node and backup would get:{names}\n\
         In a {IGNORE_FILE} beside it, write `{first}` to leave one out, or `!{first}` to deploy it. `levada secret set` keeps values safely."
    ))
    .into())
}

pub async fn rollback(
    RollbackArguments { name, to, from, connection }: RollbackArguments,
) -> Result<()> {
    let query = [("to", to), ("from", from)];
    switch(connection, Method::POST, &["workflows", &name, "rollback"], &query, Vec::new()).await
}

async fn switch(
    connection: ConnectionArguments,
    method: Method,
    path: &[&str],
    query: &[(&str, Option<String>)],
    body: Vec<u8>,
) -> Result<()> {
    let client = connection.client()?;
    let active = progress::during(client.call_with(method, path, query, body), async || {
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

pub async fn list_kept(
    VersionsArguments { name, json, connection }: VersionsArguments,
) -> Result<()> {
    let kept =
        connection.client()?.call(Method::GET, &["workflows", &name, "versions"], "").await?;
    if json {
        return answer(format_args!("{kept:#}"));
    }
    let row = |version: &Value| {
        let name = version["token_name"].as_str().map(|name| format!(" ({name})"));
        let image = |it: &Value| format!("{}@{}", text(&it["image"]), text(&it["digest"]));
        let images = Vec::from_iter(items(&version["images"]).iter().map(image));
        [
            text(&version["version"]),
            if version["active"] == true { "active" } else { "kept" }.to_owned(),
            text(&version["deployed_at"]),
            text(&version["token_id"]) + &name.unwrap_or_default(),
            if images.is_empty() { "-".to_owned() } else { images.join(", ") },
        ]
    };
    answer(table(
        ["VERSION", "STATUS", "DEPLOYED", "TOKEN", "IMAGES"],
        items(&kept["versions"]).iter().map(row),
    )?)
}

pub async fn delete(DeleteArguments { name, yes, connection }: DeleteArguments) -> Result<()> {
    let client = connection.client()?;
    let question = format!("Delete the workflow `{name}` and all its versions?");
    ensure!(yes || progress::confirm(&question)?, "`{name}` is not deleted");
    client.delete(&["workflows", &name], None).await
}
