use std::path::PathBuf;

use anyhow::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// The workflow's folder
    dir: PathBuf,
}

pub fn execute(Arguments { dir }: Arguments) -> Result<()> {
    let (workflow, _) = crate::folder::load(&dir)?;
    crate::folder::warn_of(&workflow);
    super::answer(format_args!("{} is valid", workflow.name))
}
