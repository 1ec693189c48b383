use anyhow::Result;

use crate::client::{ConnectionArguments, InputArguments, OutputArguments};
use crate::progress;

#[derive(clap::Args)]
pub struct Arguments {
    /// The workflow's name
    name: String,
    #[command(flatten)]
    input: InputArguments,
    #[command(flatten)]
    output: OutputArguments,
    /// Print the run's id, and do not wait for it
    #[arg(long, conflicts_with = "save")]
    detach: bool,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn execute(
    Arguments { name, input, output, detach, connection }: Arguments,
) -> Result<()> {
    let (client, input) = (connection.client()?, input.read()?);
    output.prepare()?;
    let run = client.start(&name, &input, !detach);
    let run = progress::during(run, async || format!("running {name}")).await?;
    super::answer(if detach { run.id } else { output.collect(&client, run).await? })
}
