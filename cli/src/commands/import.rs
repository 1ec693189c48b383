use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use levada_import::Scales;
use levada_workflow::pack::Pack;

use crate::folder;
use crate::progress::say;

#[derive(clap::Args)]
pub struct Arguments {
    /// A FaaSFlow folder, or a WfFormat file
    source: PathBuf,
    /// The folder to write, which must be new or empty
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Multiplies how long stand-ins take
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = factor)]
    time_scale: f64,
    /// Multiplies how much stand-ins read and write
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = factor)]
    size_scale: f64,
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|factor| (0.0..=1e6).contains(factor))
        .ok_or("it must be a number from 0 to 1000000")
}

pub fn execute(Arguments { source, out, time_scale, size_scale }: Arguments) -> Result<()> {
    let imported = folder::import(&source, Scales { time: time_scale, size: size_scale })?;
    let cannot_write = || format!("cannot write {}", out.display());
    fs::create_dir_all(&out).with_context(cannot_write)?;
    ensure!(
        fs::read_dir(&out)?.next().is_none(),
        "{} is not empty; choose another folder",
        out.display()
    );
    // Unpack into a scratch folder first, so that an error leaves no files behind.
    let scratch = tempfile::tempdir_in(&out).with_context(cannot_write)?;
    Pack::unpack(&imported.pack.into_bytes(), scratch.path())?;
    for entry in fs::read_dir(&scratch)?.collect::<Result<Vec<_>, _>>()? {
        fs::rename(entry.path(), out.join(entry.file_name())).with_context(cannot_write)?;
    }
    say(format_args!("Wrote the workflow {}. Try: levada run {out:?}", imported.workflow.name));
    Ok(())
}
