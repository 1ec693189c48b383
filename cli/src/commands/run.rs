use std::path::PathBuf;

use anyhow::Result;
use levada_controller::Check;
use levada_proto::cluster::{Member, url};
use levada_workflow::Workflow;

use super::Usage;
use crate::client::{Client, InputArguments, Login, OutputArguments};
use crate::local::{self, ClusterArguments, LocalCluster, Persistence};
use crate::progress;
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct Arguments {
    /// The workflow's folder
    dir: PathBuf,
    /// Also deploy these folders, for child runs
    #[arg(long, value_name = "DIR", num_args = 1..)]
    with: Vec<PathBuf>,
    #[command(flatten)]
    input: InputArguments,
    #[command(flatten)]
    output: OutputArguments,
    #[command(flatten)]
    cluster: ClusterArguments,
}

pub async fn execute(Arguments { dir, with, input, output, cluster }: Arguments) -> Result<()> {
    let mut folders = Vec::new();
    for dir in [dir].into_iter().chain(with) {
        let (workflow, pack) = crate::folder::load(&dir)?;
        crate::folder::warn_of(&workflow);
        if folders.iter().any(|(_, other, _): &(_, Workflow, _)| other.name == workflow.name) {
            return Err(Usage(format!("two of the folders are named `{}`", workflow.name)).into());
        }
        folders.push((dir, workflow, pack));
    }
    let input = input.read()?;
    output.prepare()?;
    let mut signals = Signals::catch()?;
    let token = levada_system::random_hex(24);
    let mut cluster =
        LocalCluster::start(&cluster, local::ANY_PORT, Persistence::Nothing, &token).await?;
    let (controller, name) = (cluster.controller.clone(), folders[0].1.name.clone());
    let work = async {
        controller.wait_until_booted().await;
        for (dir, workflow, pack) in folders {
            super::secrets::set_from_environment(&controller, &workflow).await?;
            match pack {
                Some(pack) => {
                    _ = controller.deploy(&workflow.name, pack.into_bytes(), Check::Nothing).await?
                }
                None => controller.deploy_in_place(workflow, dir.canonicalize()?).await?,
            }
        }
        controller.open().await?;
        let client = |member: &Member| {
            Client::new(&url(member.address), Login { token: token.clone(), ..Login::default() })
        };
        let agents = controller.cluster().members.iter().map(client).collect::<Result<Vec<_>>>()?;
        let run = agents[0].start(&name, &input, true, None);
        let run = progress::during(run, async || describe_calls(&agents).await).await?;
        output.collect(&agents[0], run).await
    };
    let outcome = tokio::select! {
        outcome = work => outcome,
        failure = cluster.failure() => Err(failure),
        signal = signals.next() => Err(signal.into()),
    };
    // Stop first, so that the output comes after all that the functions printed.
    cluster.stop(&mut signals).await;
    super::answer(outcome?)
}

async fn describe_calls(agents: &[Client]) -> String {
    let (mut done, mut active) = (0, 0);
    for agent in agents {
        let metrics = agent.metrics().await.unwrap_or_default();
        let sum = |name| -> u64 {
            let samples = metrics.lines().filter(|line| line.starts_with(name));
            samples.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum()
        };
        done += sum("levada_step_duration_seconds_count");
        active += sum("levada_active_calls");
    }
    format!("calls: {done} done, {active} under way")
}
