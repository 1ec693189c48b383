use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use levada_workflow::FILE_NAME;

use crate::progress::say;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder, made if it is missing
    dir: PathBuf,
}

pub fn execute(Arguments { dir }: Arguments) -> Result<()> {
    fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
    let name = name_for(&dir.canonicalize()?.file_name().unwrap_or_default().to_string_lossy());
    let yaml =
        include_str!("../../template/levada.yaml").replacen("NAME", &format!("\"{name}\""), 1);
    let files = [(FILE_NAME, &*yaml), ("main.py", include_str!("../../template/main.py"))];
    let files = files.map(|(file, text)| (dir.join(file), text));
    if let Some((taken, _)) = files.iter().find(|(path, _)| path.symlink_metadata().is_ok()) {
        bail!("{} is already there; choose another folder", taken.display());
    }
    for (path, text) in &files {
        let written = File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    say(format_args!("Made {FILE_NAME} and main.py. Try: levada run {dir:?}"));
    Ok(())
}

fn name_for(folder: &str) -> String {
    let words = folder.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    if name.is_empty() { "hello".to_owned() } else { name.chars().take(100).collect() }
}
