//! `rerun`.

use anyhow::Result;

use crate::client::{ConnectionArguments, OutputArguments};
use crate::progress::{self, say};

#[derive(clap::Args)]
pub struct Arguments {
    /// The id of the run whose input to use
    run: String,
    #[command(flatten)]
    output: OutputArguments,
    /// Print the new run's id, and do not wait for it
    #[arg(long, conflicts_with = "save")]
    detach: bool,
    /// An idempotency key: a repeat with it gives the first new run, and starts no other
    #[arg(long)]
    key: Option<String>,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn execute(Arguments { run, output, detach, key, connection }: Arguments) -> Result<()> {
    let client = connection.client()?;
    output.prepare()?;
    let again = client.rerun(&run, !detach, key.as_deref());
    let again = progress::during(again, async || format!("running {run} again")).await?;
    if again.error.is_some() {
        say(format_args!("`levada show {}` has the new run's steps", again.id));
    }
    super::answer(if detach { again.id } else { output.collect(&client, again).await? })
}
