//! `secret`.

use std::io::{self, IsTerminal, Read};

use anyhow::{Context, Result};
use levada_controller::Controller;
use levada_workflow::Workflow;
use reqwest::Method;
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};

use super::Usage;
use super::table::{ListArguments, text};
use crate::client::ConnectionArguments;
use crate::progress;

/// The most that is read from stdin. It exceeds the controller's limit, so that the controller's
/// error can name that limit.
const MAX_READ_BYTES: u64 = 1 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Set a secret to what is on stdin, without its last line end
    Set {
        #[command(flatten)]
        secret: Named,
        /// The workflows that may list it, such as 'data-*' [default: those that it had, or the token's]
        #[arg(long, value_name = "PATTERN")]
        workflow: Option<String>,
    },
    /// List the secrets' names
    List(ListArguments),
    /// Remove a secret that no workflow or run needs
    Delete {
        #[command(flatten)]
        secret: Named,
        /// Remove it even if workflows or runs need it; their calls then fail
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
pub struct Named {
    /// The name of the variable that functions find it in
    name: String,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn execute(command: Command) -> Result<()> {
    match command {
        Command::Set { secret: Named { name, connection }, workflow } => {
            levada_workflow::check_secret(&name).map_err(Usage)?;
            let client = connection.client()?;
            let value = read_value().context("cannot read the secret")?;
            client
                .call_with(Method::PUT, &["secrets", &name], &[("workflow", workflow)], value)
                .await
                .map(drop)
        }
        Command::Delete { secret: Named { name, connection }, force } => {
            levada_workflow::check_secret(&name).map_err(Usage)?;
            connection.client()?.delete(&["secrets", &name], force.then_some("force=true")).await
        }
        Command::List(list) => {
            let row = |secret: &serde_json::Value| {
                ["name", "set_at", "workflow"].map(|key| text(&secret[key]))
            };
            list.show("secrets", ["NAME", "SET", "WORKFLOW"], row).await
        }
    }
}

fn read_value() -> io::Result<String> {
    let (stdin, mut value) = (io::stdin(), String::new());
    if stdin.is_terminal() {
        progress::write(b"Value: ");
        let usual = tcgetattr(&stdin)?;
        let mut quiet = usual.clone();
        quiet.local_modes = (usual.local_modes - LocalModes::ECHO) | LocalModes::ECHONL;
        tcsetattr(&stdin, OptionalActions::Now, &quiet)?;
        let read = stdin.read_line(&mut value);
        tcsetattr(&stdin, OptionalActions::Now, &usual)?;
        read?;
    } else {
        stdin.take(MAX_READ_BYTES).read_to_string(&mut value)?;
    }
    let value = value.trim_start_matches('\u{feff}');
    Ok(value.strip_suffix("\r\n").or(value.strip_suffix('\n')).unwrap_or(value).to_owned())
}

/// Sets each missing secret of a workflow from the variable of its name, for `run` and `dev`.
pub async fn set_from_environment(controller: &Controller, workflow: &Workflow) -> Result<()> {
    for name in workflow.functions.iter().flat_map(|function| &function.secrets) {
        if let Ok(value) = std::env::var(name)
            && !controller.cluster().secrets.contains_key(name)
        {
            controller
                .set_secret(name, value.as_bytes())
                .await
                .with_context(|| format!("cannot set {name}"))?;
        }
    }
    Ok(())
}
