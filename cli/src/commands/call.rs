//! `call`: one Python function in the foreground, with the terminal, so that a debugger works.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use levada_workflow::Workflow;

use super::Usage;
use crate::client::InputArguments;
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct Arguments {
    /// The workflow's folder
    dir: PathBuf,
    /// The function's name. The input is its arguments, as a step's `with` would give them
    function: String,
    #[command(flatten)]
    input: InputArguments,
}

pub async fn execute(Arguments { dir, function: name, input }: Arguments) -> Result<()> {
    let workflow = Workflow::load(&dir)?;
    let names =
        Vec::from_iter(workflow.functions.iter().map(|function| &*function.name)).join(", ");
    let unknown =
        || Usage(format!("`{}` has no function `{name}`; it has: {names}", workflow.name));
    let function = workflow.functions.iter().find(|it| it.name == name).ok_or_else(unknown)?;
    let a_program =
        || Usage(format!("`{name}` is a program of its own, which you can start as it is"));
    let handler = function.handler.as_ref().ok_or_else(a_program)?;

    let scratch = tempfile::tempdir()?;
    let sdk = scratch.path().join("sdk");
    levada_agent::unpack_sdk(&sdk)?;
    input.read()?.write_to(scratch.path())?;
    // Ctrl-C is for the function, or its debugger.
    let _caught = Signals::catch()?;
    let mut python = Command::new("python3");
    python.arg(sdk.join("call.py")).args([handler, &name]).arg(scratch.path());
    python.current_dir(&dir).envs(function.env.iter().cloned());
    ensure!(python.status().context("cannot run python3")?.success(), "the call failed");
    Ok(())
}
