use std::convert::Infallible;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use levada_controller::{Check, Controller};
use levada_proto::cluster::url;
use levada_system::blocking;
use levada_workflow::pack;

use super::Usage;
use crate::client::{self, Login, Logins};
use crate::local::{self, ClusterArguments, LocalCluster, Persistence};
use crate::progress::say;
use crate::signals::Signals;

/// How often folders are polled. Unlike inotify, polling follows links and recreated folders.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The inverse of the share of a core that polling may take. A large folder is polled less often.
const POLL_SHARE: u32 = 30;

#[derive(clap::Args)]
pub struct Arguments {
    /// Workflows' folders
    #[arg(value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// The address of the first agent
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7400", value_parser = local::loopback)]
    listen: SocketAddr,
    /// Keep workflows, runs and tokens here from one start to the next [default: a temporary folder]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    cluster: ClusterArguments,
}

struct Watched {
    dir: PathBuf,
    /// The name of the workflow that was last deployed from this folder.
    name: String,
    /// The folder as it was when a deploy was last tried.
    tried: Snapshot,
    /// The folder as it was at the last poll.
    seen: Snapshot,
}

/// Each file's name, size, inode and time of change. None if the folder cannot be read.
type Snapshot = Option<Vec<(PathBuf, u64, u64, i64, i64)>>;

pub async fn execute(Arguments { dirs, listen, data_dir, cluster }: Arguments) -> Result<()> {
    let mut folders: Vec<Watched> = Vec::new();
    for dir in dirs {
        let (seen, name) = (snapshot(&dir), name_of(&dir, &folders)?);
        folders.push(Watched { dir, name, tried: seen.clone(), seen });
    }
    let mut signals = Signals::catch()?;
    let token = client::token_from_env();
    let is_chosen = token.is_some();
    let token = match (token, &data_dir) {
        (Some(token), _) => token,
        (None, Some(dir)) => local::kept_token(dir)?,
        (None, None) => levada_system::random_hex(24),
    };
    let keeps = data_dir.as_deref().map_or(Persistence::Runs, Persistence::In);
    let mut cluster = LocalCluster::start(&cluster, listen, keeps, &token).await?;
    let controller = cluster.controller.clone();
    let mut replaced = None;
    let serve = async {
        controller.wait_until_booted().await;
        for Watched { dir, name, .. } in &folders {
            // With no version to fall back on, it is better that runs show what is wrong.
            deploy(&controller, dir, name, Check::Nothing).await?;
        }
        let url = url(controller.cluster().members[0].address);
        let entry = if is_chosen { String::new() } else { format!("#token={token}") };
        say(format_args!("Its page is {url}/{entry}"));
        replaced = Logins::read().ok().map(|before| (before, url.clone()));
        match Logins::save(&url, Login { token, ..Login::default() }) {
            Ok(path) => say(format_args!("Its token is saved in {}", path.display())),
            Err(error) => {
                say(format_args!("warning: {error:#}; set LEVADA_TOKEN to choose the token"))
            }
        }
        controller.open().await?;
        say(format_args!("Ready at {url}; Ctrl-C stops it"));
        anyhow::Ok(follow_changes(&controller, folders).await)
    };
    let outcome = tokio::select! {
        Err(error) = serve => Err(error),
        failure = cluster.failure() => Err(failure),
        _ = signals.next() => Ok(()),
    };
    // Saving the login has warned already if this cannot work.
    _ = replaced.map(|(before, url)| before.give_back(&url));
    cluster.stop(&mut signals).await;
    outcome
}

fn name_of(dir: &Path, folders: &[Watched]) -> Result<String> {
    let name = crate::folder::load(dir)?.0.name;
    match folders.iter().find(|other| other.name == name && other.dir != dir) {
        None => Ok(name),
        Some(other) => Err(Usage(format!(
            "{} and {} are both named `{name}`",
            other.dir.display(),
            dir.display()
        ))
        .into()),
    }
}

async fn deploy(controller: &Controller, dir: &Path, name: &str, check: Check) -> Result<()> {
    let folder = dir.to_owned();
    let crate::folder::Packed { workflow, pack, .. } =
        blocking(move || crate::folder::pack(&folder)).await?;
    super::secrets::set_from_environment(controller, &workflow).await?;
    let version = pack.version();
    if controller
        .deploy(name, pack.into_bytes(), check)
        .await
        .with_context(|| format!("cannot deploy {name}"))?
    {
        say(format_args!("Deployed {name} {version}"));
    }
    Ok(())
}

async fn follow_changes(controller: &Controller, mut folders: Vec<Watched>) -> Infallible {
    let mut polling = Duration::ZERO;
    loop {
        tokio::time::sleep(POLL_INTERVAL.max(std::mem::take(&mut polling) * POLL_SHARE)).await;
        for index in 0..folders.len() {
            let (dir, began) = (folders[index].dir.clone(), Instant::now());
            let (now, dir) = blocking(move || (snapshot(&dir), dir)).await;
            polling += began.elapsed();
            let folder = &mut folders[index];
            // An editor saves in several steps, so wait until two polls agree.
            if std::mem::replace(&mut folder.seen, now) != folder.seen
                || folder.seen == folder.tried
            {
                continue;
            }
            folder.tried = folder.seen.clone();
            let redeploy = async {
                let name = name_of(&dir, &folders)?;
                deploy(controller, &dir, &name, Check::Handlers).await.map(|()| name)
            };
            match redeploy.await {
                Ok(name) if name != folders[index].name => {
                    _ = controller.delete(&std::mem::replace(&mut folders[index].name, name)).await;
                }
                Ok(_) => {}
                Err(error) => {
                    say(format_args!("error: {error:#}\nThe last good version serves on"))
                }
            }
        }
    }
}

fn snapshot(dir: &Path) -> Snapshot {
    let files = pack::list(dir).ok()?.into_iter();
    Some(
        files
            .map(|(name, file)| (name, file.size(), file.ino(), file.ctime(), file.ctime_nsec()))
            .collect(),
    )
}
