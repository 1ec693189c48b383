use std::path::PathBuf;

use anyhow::Result;
use levada_workflow::Workflow;

#[derive(clap::Args)]
pub struct Arguments {
    /// The workflow's folder
    dir: PathBuf,
}

pub fn execute(Arguments { dir }: Arguments) -> Result<()> {
    super::answer(format_args!("{} is valid", Workflow::load(&dir)?.name))
}
