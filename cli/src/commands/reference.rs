//! What other tools are told of Levada: shells, `man` and editors.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use super::answer;

const MORE: &str =
    "LEVADA_URL, LEVADA_TOKEN and LEVADA_CA name a cluster, in place of `levada login`.

The exit status is 0 for success, 1 for a failure, and 2 for bad usage or an invalid workflow.

The manual is in /usr/share/doc/levada/docs, or under /usr/local from the tarball.";

pub fn schema() -> Result<()> {
    answer(format_args!("{:#}", levada_workflow::json_schema()))
}

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public_commands(), "levada", &mut script);
    answer(String::from_utf8(script)?.trim_end())
}

pub fn man_pages(dir: &Path) -> Result<()> {
    clap_mangen::generate_to(public_commands().after_help(MORE), dir)
        .with_context(|| format!("cannot write to {}", dir.display()))
}

/// Returns the command line without its hidden commands, which completions would offer too.
fn public_commands() -> clap::Command {
    let all = crate::Arguments::command();
    let public = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let about = all.get_about().cloned().unwrap_or_default();
    clap::Command::new("levada").version(env!("CARGO_PKG_VERSION")).about(about).subcommands(public)
}
