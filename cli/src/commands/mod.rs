//! The commands.

mod access;
mod audit;
mod bulk;
mod call;
mod daemons;
mod dev;
mod doctor;
mod filters;
mod import;
mod init;
mod invoke;
mod logs;
mod nodes;
mod plan;
mod redrive;
mod reference;
mod rerun;
mod run;
mod runs;
mod schedules;
mod secrets;
mod show;
mod table;
mod timeline;
mod validate;
mod versions;

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};

pub use daemons::agent::settings_in;

use crate::local;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a new workflow in a folder
    Init(init::Arguments),
    /// Check a workflow without running it
    Validate(validate::Arguments),
    /// Turn a FaaSFlow folder or a WfFormat trace into a workflow
    Import(import::Arguments),
    /// Run a workflow once on a private cluster, and print its output
    Run(run::Arguments),
    /// Call one Python function in the foreground, and print its value
    Call(call::Arguments),
    /// Keep a local cluster up, and deploy folders again when they change
    Dev(dev::Arguments),
    /// Run a deployed workflow, and print its output
    Invoke(invoke::Arguments),
    /// List runs, newest first
    Runs(runs::ListArguments),
    /// Show a run, with a timeline of its steps
    Show(show::Arguments),
    /// Print what a run's functions printed, from all nodes
    Logs(logs::Arguments),
    /// Stop a run, or all that pass some filters
    Cancel(runs::CancelArguments),
    /// Go on with a failed or cancelled run, or with all that pass some filters
    Redrive(redrive::Arguments),
    /// Start a new run with the input of an earlier one, and print its output
    Rerun(rerun::Arguments),
    /// Send a signal to a run, for a `wait` step
    Signal(runs::SignalArguments),
    /// Make a folder the active version of its workflow
    Deploy(versions::DeployArguments),
    /// List the deployed workflows
    Workflows(table::ListArguments),
    /// List a workflow's kept versions
    Versions(versions::VersionsArguments),
    /// Go back to an earlier version of a workflow
    Rollback(versions::RollbackArguments),
    /// Remove a workflow and its versions
    Delete(versions::DeleteArguments),
    /// List, pause, resume and backfill schedules
    Schedules(schedules::Arguments),
    /// Show where a workflow's steps run, and why
    Plan(plan::Arguments),
    /// List the cluster's nodes
    Nodes(table::ListArguments),
    /// Move all work off a node
    Drain(nodes::DrainArguments),
    /// Check this host and its cluster, and say what to mend
    Doctor(doctor::Arguments),
    /// Make, list and revoke tokens
    #[command(subcommand)]
    Token(access::TokenCommand),
    /// Set, list and delete secrets
    #[command(subcommand)]
    Secret(secrets::Command),
    /// List who changed what
    Audit(audit::Arguments),
    /// Save a cluster's URL, and the token on stdin, for the other commands
    Login(access::LoginArguments),
    /// Run a cluster's controller
    Controller(daemons::controller::Arguments),
    /// Run a node of a cluster
    Agent(Box<daemons::agent::Arguments>),
    /// Print a JSON Schema of levada.yaml, for editors
    Schema,
    /// Print a shell's completions for levada
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    ManPages { dir: std::path::PathBuf },
    #[command(hide = true)]
    LocalAgent,
    #[command(hide = true)]
    Janitor { duties: String },
}

/// The command was used wrongly: exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

impl Command {
    /// Runs the command. `flags` are its own arguments, which a daemon lays over its file's.
    pub fn execute(self, flags: &clap::ArgMatches) -> Result<()> {
        match self {
            Self::Init(arguments) => init::execute(arguments),
            Self::Validate(arguments) => validate::execute(arguments),
            Self::Import(arguments) => import::execute(arguments),
            Self::Run(arguments) => block_on(run::execute(arguments)),
            Self::Call(arguments) => block_on(call::execute(arguments)),
            Self::Dev(arguments) => block_on(dev::execute(arguments)),
            Self::Invoke(arguments) => block_on(invoke::execute(arguments)),
            Self::Runs(arguments) => block_on(runs::list(arguments)),
            Self::Show(arguments) => block_on(show::execute(arguments)),
            Self::Logs(arguments) => block_on(logs::execute(arguments)),
            Self::Cancel(arguments) => block_on(runs::cancel(arguments)),
            Self::Redrive(arguments) => block_on(redrive::run(arguments)),
            Self::Rerun(arguments) => block_on(rerun::execute(arguments)),
            Self::Signal(arguments) => block_on(runs::signal(arguments)),
            Self::Deploy(arguments) => block_on(versions::deploy(arguments)),
            Self::Workflows(arguments) => block_on(versions::list(arguments)),
            Self::Versions(arguments) => block_on(versions::list_kept(arguments)),
            Self::Schedules(arguments) => block_on(schedules::execute(arguments)),
            Self::Rollback(arguments) => block_on(versions::rollback(arguments)),
            Self::Delete(arguments) => block_on(versions::delete(arguments)),
            Self::Plan(arguments) => block_on(plan::execute(arguments)),
            Self::Nodes(arguments) => block_on(nodes::list(arguments)),
            Self::Drain(arguments) => block_on(nodes::drain(arguments)),
            Self::Doctor(arguments) => block_on(doctor::execute(arguments)),
            Self::Token(command) => block_on(access::token(command)),
            Self::Audit(arguments) => block_on(audit::execute(arguments)),
            Self::Secret(command) => block_on(secrets::execute(command)),
            Self::Login(arguments) => block_on(access::login(arguments)),
            Self::Controller(arguments) => block_on(daemons::controller::execute(arguments, flags)),
            Self::Agent(arguments) => daemons::agent::execute(&arguments, flags),
            Self::Schema => reference::schema(),
            Self::Completions { shell } => reference::completions(shell),
            Self::ManPages { dir } => reference::man_pages(&dir),
            Self::LocalAgent => local::agent::main(),
            Self::Janitor { duties } => block_on(local::janitor::main(&duties)),
        }
    }
}

fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    runtime.shutdown_background();
    outcome
}

/// Prints what the command was asked for. A reader that has had enough, such as `head`, is no
/// error.
pub fn answer(text: impl Display) -> Result<()> {
    answer_in_part(text).map(drop)
}

/// Prints a part of the answer. Returns false if stdout's reader has gone.
fn answer_in_part(text: impl Display) -> Result<bool> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write to stdout"),
    }
}
