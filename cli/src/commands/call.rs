//! `call`: one Python function in the foreground, with the terminal, so that a debugger works.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use levada_workflow::Workflow;
use serde_json::Value;

use super::Usage;
use super::table::{items, size, text};
use super::timeline::StepName;
use super::versions::variable;
use crate::client::{Client, ConnectionArguments, InputArguments, OutputArguments};
use crate::progress::say;
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct Arguments {
    /// The workflow's folder
    dir: PathBuf,
    /// The function's name. The input is its arguments, as a step's `with` would give them
    function: String,
    #[command(flatten)]
    input: InputArguments,
    /// Take the arguments from this run, as its --step last had them
    #[arg(long, value_name = "RUN", requires = "step", conflicts_with_all = ["input", "files"])]
    from: Option<String>,
    /// The step of that run, such as load[3]
    #[arg(long, value_name = "STEP", requires = "from", value_parser = StepName::parse)]
    step: Option<StepName>,
    /// Set a variable, over the function's own `env`
    #[arg(long, value_name = "KEY=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// If the function raises, open the debugger there
    #[arg(long)]
    pdb: bool,
    #[command(flatten)]
    output: OutputArguments,
    #[command(flatten)]
    connection: ConnectionArguments,
}

pub async fn execute(arguments: Arguments) -> Result<()> {
    let Arguments { dir, function: name, input, from, step, env, pdb, output, connection } =
        arguments;
    let workflow = Workflow::load(&dir)?;
    let names =
        Vec::from_iter(workflow.functions.iter().map(|function| &*function.name)).join(", ");
    let unknown =
        || Usage(format!("`{}` has no function `{name}`; it has: {names}", workflow.name));
    let function = workflow.functions.iter().find(|it| it.name == name).ok_or_else(unknown)?;
    let a_program =
        || Usage(format!("`{name}` is a program of its own, which you can start as it is"));
    let handler = function.handler.as_ref().ok_or_else(a_program)?;

    output.prepare()?;
    let scratch = tempfile::tempdir()?;
    let (sdk, results) = (scratch.path().join("sdk"), scratch.path().join("result"));
    levada_agent::unpack_sdk(&sdk)?;
    match from.zip(step.as_ref()) {
        Some((run, step)) => {
            fetch(&connection.client()?, &run, step, &name, scratch.path()).await?
        }
        None => input.read()?.write_to(scratch.path())?,
    }
    // Ctrl-C is for the function, or its debugger.
    let _caught = Signals::catch()?;
    let mut python = Command::new("python3");
    let step = step.as_ref().map_or(&name, |step| &step.id);
    python.arg(sdk.join("call.py")).args([handler, step]).arg(scratch.path());
    python.args(pdb.then_some("--pdb")).args(output.dir().map(|_| "--save"));
    python.current_dir(&dir).envs(function.env.iter().cloned()).envs(env);
    ensure!(python.status().context("cannot run python3")?.success(), "the call failed");
    // A function that exits, or a debugger that quits, leaves no result.
    let Ok(described) = fs::read(results.join("described.json")) else { return Ok(()) };
    let (result, pointers): (Value, Vec<String>) = serde_json::from_slice(&described)?;
    output.save_local(&result, &pointers, &results)
}

/// Writes the arguments of a step's last attempt to a folder: `arguments.json` as the API describes
/// them, and each blob as a file named by its id.
async fn fetch(
    client: &Client,
    run: &str,
    step: &StepName,
    function: &str,
    dir: &Path,
) -> Result<()> {
    let (answer, name) = (step.attempts(client, run).await?, &step.text);
    let attempts = items(&answer["attempts"]);
    let last = attempts.last().with_context(|| format!("no attempt at `{name}` is on record"))?;
    if last["kind"] != "call" {
        return Err(
            Usage(format!("`{name}` is a `{}` step, not a call", text(&last["kind"]))).into()
        );
    }
    let attempt = attempts.iter().rfind(|attempt| !attempt["arguments"].is_null());
    let attempt =
        attempt.with_context(|| format!("the arguments of `{name}` are not on record"))?;
    let arguments = client.whole(&attempt["arguments"]).await?;
    let size = size(&arguments["size"]);
    ensure!(
        arguments["complete"] == true,
        "only a preview of the {size} that `{name}` was given is on record"
    );
    if attempt["target"] != function {
        say(format_args!(
            "warning: `{name}` called `{}`, not `{function}`",
            text(&attempt["target"])
        ));
    }
    if attempt["redrive"] != last["redrive"] {
        say(format_args!("warning: these arguments are from before redrive {}", last["redrive"]));
    }
    if arguments["masked"] == true {
        say("warning: the arguments held a secret, and have stars in its place");
    }
    client.download_blobs(&arguments, dir).await?;
    Ok(fs::write(dir.join("arguments.json"), arguments.to_string())?)
}
