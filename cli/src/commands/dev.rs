use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use levada_controller::Controller;
use levada_workflow::Workflow;
use notify::{RecursiveMode, Watcher};
use tokio::sync::watch;

use super::Usage;
use crate::client::{self, Logins};
use crate::local::{self, ClusterArguments, LocalCluster, folder};
use crate::progress::say;
use crate::signals::Signals;

/// An editor saves in several steps.
const SETTLE_TIME: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Arguments {
    /// Workflows' folders
    #[arg(value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// The address of the first agent
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7400", value_parser = local::loopback)]
    listen: SocketAddr,
    /// Where the cluster keeps its files [default: a temporary folder]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    cluster: ClusterArguments,
}

struct Watched {
    dir: PathBuf,
    version: String,
    workflow: Workflow,
}

pub async fn execute(Arguments { dirs, listen, data_dir, cluster }: Arguments) -> Result<()> {
    let (changed, changes) = watch::channel(());
    let mut watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
        if !event.is_ok_and(|event| event.kind.is_access()) {
            changed.send_replace(());
        }
    })?;
    let mut folders: Vec<Watched> = Vec::new();
    for dir in dirs {
        let workflow = load(&dir, &folders)?;
        let watching = watcher.watch(&dir, RecursiveMode::Recursive);
        watching.with_context(|| format!("cannot watch {} for changes", dir.display()))?;
        folders.push(Watched { version: folder::fingerprint(&dir), dir, workflow });
    }
    let mut signals = Signals::catch()?;
    let token = client::token_from_env().map_or_else(local::new_token, Ok)?;
    let mut cluster = LocalCluster::start(&cluster, listen, data_dir.as_deref(), &token)?;
    let (controller, nodes) = (cluster.controller.clone(), cluster.nodes());
    let serve = async {
        let url = format!("http://{}", controller.members(nodes).await[0].address);
        for Watched { dir, version, workflow } in &folders {
            controller.deploy(workflow, version.clone(), dir.canonicalize()?).await?;
            say(format_args!("Deployed {}", workflow.name));
        }
        match Logins::save(&url, &token) {
            Ok(path) => say(format_args!("Its token is saved in {}", path.display())),
            Err(error) => {
                say(format_args!("warning: {error:#}; set LEVADA_TOKEN to choose the token"))
            }
        }
        controller.open().await;
        say(format_args!("Ready at {url}; Ctrl-C stops it"));
        follow_changes(&controller, folders, changes).await
    };
    let outcome = tokio::select! {
        Err(error) = serve => Err(error),
        failure = cluster.failure() => Err(failure),
        _ = signals.next() => Ok(()),
    };
    cluster.stop(&mut signals).await;
    outcome
}

fn load(dir: &Path, folders: &[Watched]) -> Result<Workflow> {
    let workflow = Workflow::load(dir)?;
    match folders.iter().find(|other| other.workflow.name == workflow.name && other.dir != dir) {
        None => Ok(workflow),
        Some(Watched { dir: other, .. }) => {
            let (dir, other, name) = (dir.display(), other.display(), workflow.name);
            Err(Usage(format!("{other} and {dir} are both named `{name}`")).into())
        }
    }
}

async fn follow_changes(
    controller: &Controller,
    mut folders: Vec<Watched>,
    mut changes: watch::Receiver<()>,
) -> Result<Infallible> {
    loop {
        changes.changed().await?;
        tokio::time::sleep(SETTLE_TIME).await;
        changes.mark_unchanged();
        for index in 0..folders.len() {
            let dir = folders[index].dir.clone();
            let version = folder::fingerprint(&dir);
            if std::mem::replace(&mut folders[index].version, version.clone()) == version {
                continue;
            }
            let deploy = async {
                let workflow = load(&dir, &folders)?;
                controller.deploy(&workflow, version, dir.canonicalize()?).await?;
                anyhow::Ok(workflow)
            };
            match deploy.await {
                Ok(workflow) => {
                    say(format_args!("Deployed {} again", workflow.name));
                    folders[index].workflow = workflow;
                }
                Err(error) => {
                    say(format_args!("error: {error:#}\nThe last good version serves on"))
                }
            }
        }
    }
}
