//! What a user gets of an ended run: its output, its bytes as files, or its error.

use std::collections::HashSet;
use std::fmt;
use std::fs::{self, File};
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use super::{Client, Run};
use crate::progress::{escape_controls, say};

/// The longest name of a saved file. It leaves room for a number within the limit of 255 bytes.
const MAX_NAME_BYTES: usize = 200;

#[derive(clap::Args)]
pub struct OutputArguments {
    /// Write the output's bytes to files in this folder
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
}

impl OutputArguments {
    /// Checks that files can be saved, so that a bad folder fails before the run rather than after
    /// it.
    pub fn prepare(&self) -> Result<()> {
        let Some(dir) = &self.save else { return Ok(()) };
        let probe = fs::create_dir_all(dir).and_then(|()| tempfile::tempfile_in(dir));
        probe.map(drop).with_context(|| format!("cannot save files in {}", dir.display()))
    }

    /// Saves the output's bytes, and returns the text to print.
    pub async fn collect(&self, client: &Client, run: Run) -> Result<String> {
        if let Some(error) = run.error {
            return Err(error.into());
        }
        self.save_bytes(client, &run).await?;
        let output = run.output;
        Ok(if std::io::stdout().is_terminal() { format!("{output:#}") } else { output.to_string() })
    }

    pub async fn save_bytes(&self, client: &Client, run: &Run) -> Result<()> {
        match &self.save {
            Some(dir) => save(client, run, dir).await?,
            None if run.blobs.is_empty() => {}
            None => say("The output holds bytes; --save DIR writes them to files"),
        }
        Ok(())
    }
}

async fn save(client: &Client, run: &Run, dir: &Path) -> Result<()> {
    for (pointer, file) in run.blobs.iter().zip(file_names(&run.output, &run.blobs)) {
        let path = dir.join(file);
        let download = async {
            let shown = run.output.pointer(pointer).unwrap_or(&Value::Null);
            let id = shown["$blob"].as_str();
            let mut response = client.blob(&run.id, id.context("the output lacks a blob")?).await?;
            fs::create_dir_all(path.parent().unwrap_or(dir))?;
            let mut file = File::create(&path)?;
            file.write_all(&npy_header(shown).unwrap_or_default())?;
            while let Some(chunk) = response.chunk().await? {
                file.write_all(&chunk)?;
            }
            anyhow::Ok(())
        };
        download.await.with_context(|| format!("cannot save {}", path.display()))?;
    }
    say(format_args!("Saved {} file(s) in {}", run.blobs.len(), dir.display()));
    Ok(())
}

/// Returns a file name for each blob: its place in the output, or the `name` of a `{name, data}`.
/// No name leaves the folder or is given twice.
fn file_names(output: &Value, pointers: &[String]) -> Vec<PathBuf> {
    let wanted: Vec<PathBuf> = pointers.iter().map(|pointer| file_name(output, pointer)).collect();
    let folders = wanted.iter().flat_map(|path| path.ancestors().skip(1));
    let mut taken: HashSet<PathBuf> = folders.map(Path::to_owned).collect();
    let unique = |(index, mut path): (usize, PathBuf)| {
        while !taken.insert(path.clone()) {
            path.set_file_name(format!(
                "{index}-{}",
                path.file_name().unwrap_or_default().display()
            ));
        }
        path
    };
    wanted.iter().cloned().enumerate().map(unique).collect()
}

fn file_name(output: &Value, pointer: &str) -> PathBuf {
    let entry = pointer.strip_suffix("/data");
    let name = entry.and_then(|entry| output.pointer(entry)?["name"].as_str());
    let place =
        name.and(entry).map_or(pointer, |entry| entry.rsplit_once('/').unwrap_or_default().0);
    let keys = place.split('/').skip(1).map(|key| key.replace("~1", "/").replace("~0", "~"));
    let pieces = keys.chain(name.map(str::to_owned)).collect::<Vec<_>>().join("/");
    let pieces = pieces.split('/').filter(|piece| !["", ".", ".."].contains(piece));
    let shorten =
        |piece: &str| piece[..piece.floor_char_boundary(MAX_NAME_BYTES)].replace('\0', "_");
    let path = Some(pieces.map(shorten).collect()).filter(|path| path != Path::new(""));
    let mut path: PathBuf = path.unwrap_or("output".into());
    let has = |key| output.pointer(pointer).is_some_and(|shown| shown.get(key).is_some());
    for (key, extension) in [("dtype", "npy"), ("table", "arrow")] {
        if has(key) && path.extension() != Some(extension.as_ref()) {
            path.add_extension(extension);
        }
    }
    path
}

/// Returns what a `.npy` file has before an array's bytes. None for other bytes.
fn npy_header(shown: &Value) -> Option<Vec<u8>> {
    const START: &[u8] = b"\x93NUMPY\x02\x00";
    let (dtype, shape) = (shown["dtype"].as_str()?, shown["shape"].as_array()?);
    let dtype = if dtype.starts_with('[') { dtype.to_owned() } else { format!("'{dtype}'") };
    let shape = String::from_iter(shape.iter().map(|length| format!("{length},")));
    let text = format!("{{'descr': {dtype}, 'fortran_order': False, 'shape': ({shape})}}");
    // The array's bytes start at a multiple of 64.
    let before = START.len() + size_of::<u32>();
    let width = (before + text.len() + 1).next_multiple_of(64) - before - 1;
    Some([START, &(width as u32 + 1).to_le_bytes(), format!("{text:width$}\n").as_bytes()].concat())
}

#[derive(Debug, Deserialize)]
pub struct RunError {
    kind: String,
    r#type: Option<String>,
    message: String,
    data: Value,
    step: Option<String>,
    items: Vec<u32>,
    attempts: u32,
    trace: Option<String>,
}

impl std::error::Error for RunError {}

impl fmt::Display for RunError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.step {
            None if self.kind == "cancelled" => return write!(f, "{}", self.message),
            Some(step) => write!(f, "step `{step}` failed")?,
            None => write!(f, "the run failed")?,
        }
        if !self.items.is_empty() {
            write!(f, " on item {:?}", self.items)?;
        }
        if self.attempts > 1 {
            write!(f, " after {} attempts", self.attempts)?;
        }
        if self.kind != "failed" {
            write!(f, " ({})", self.kind)?;
        }
        let said = [self.r#type.as_deref().unwrap_or_default(), &self.message];
        said.iter()
            .filter(|text| !text.is_empty())
            .try_for_each(|text| write!(f, ": {}", escape_controls(text)))?;
        if !self.data.is_null() {
            write!(f, "\ndata: {}", self.data)?;
        }
        // A crash's trace is what the instance printed, which is on the terminal already.
        let trace = self.trace.as_ref().filter(|_| ["exception", "timeout"].contains(&&*self.kind));
        let trace = trace.filter(|trace| trace.trim_end().contains('\n'));
        trace.map_or(Ok(()), |trace| write!(f, "\n{}", escape_controls(trace.trim_end())))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn saved_files_stay_in_their_folder_and_apart() {
        let output = json!({
            "pages": [{"name": "a.png"}, {"name": "a.png"}, {"name": "../../etc/x"}, {"name": "etc"}],
        });
        let cases = [
            ("", "output"),
            ("/thumbs/0", "thumbs/0"),
            ("/~1tmp~1..~1y", "tmp/y"),
            ("/pages/0/data", "pages/a.png"),
            ("/pages/1/data", "pages/4-a.png"),
            ("/pages/2/data", "pages/etc/x"),
            ("/pages/3/data", "pages/6-etc"),
        ];
        let names = file_names(&output, &cases.map(|case| case.0.to_owned()));
        assert_eq!(names, cases.map(|case| PathBuf::from(case.1)));
    }
}
