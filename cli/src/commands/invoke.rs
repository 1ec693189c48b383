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
    /// An idempotency key: a repeat with it gives the first run, and starts no other
    #[arg(long)]
    key: Option<String>,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn execute(
    Arguments { name, input, output, detach, key, connection }: Arguments,
) -> Result<()> {
    let (client, input) = (connection.client()?, input.read()?);
    output.prepare()?;
    let run = client.start(&name, &input, !detach, key.as_deref());
    let run = progress::during(run, async || format!("running {name}")).await?;
    if run.error.is_some() {
        progress::say(format_args!("`levada show {}` has this run's steps", run.id));
    }
    super::answer(if detach { run.id } else { output.collect(&client, run).await? })
}
