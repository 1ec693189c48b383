use std::path::PathBuf;

use anyhow::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// The workflow's folder
    dir: PathBuf,
}

pub fn execute(Arguments { dir }: Arguments) -> Result<()> {
    super::answer(format_args!("{} is valid", crate::folder::load(&dir)?.0.name))
}
