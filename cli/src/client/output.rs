//! What a user gets of a run: its output and other values, their bytes as files, or its error.

use std::collections::HashSet;
use std::fmt;
use std::fs::{self, File};
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use reqwest::Response;
use serde::Deserialize;
use serde_json::Value;

use super::{Client, Run};
use crate::progress::{escape_controls, say};

/// The longest name of a saved file. It leaves room for a number within the limit of 255 bytes.
const MAX_NAME_BYTES: usize = 200;

#[derive(clap::Args)]
pub struct OutputArguments {
    /// Write the bytes in what is printed to files in this folder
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
        let Some(dir) = &self.save else {
            hint_at_save("The output", !run.blobs.is_empty());
            return Ok(());
        };
        for (path, shown) in files(dir, &run.output, &run.blobs, "output") {
            let download = async {
                write_blob(&path, shown, client.blob(&run.id, id_of(shown)?).await?).await
            };
            download.await.with_context(|| format!("cannot save {}", path.display()))?;
        }
        say(format_args!("Saved {} file(s) in {}", run.blobs.len(), dir.display()));
        Ok(())
    }

    pub fn dir(&self) -> Option<&Path> {
        self.save.as_deref()
    }

    /// Saves a value as `NAME.json`, and its bytes as files below `NAME`. `shown` is as the API
    /// describes an input, arguments or a result.
    pub async fn save_value(&self, client: &Client, name: &str, shown: &Value) -> Result<()> {
        let Some(dir) = &self.save else {
            hint_at_save(&format!("The value of `{name}`"), shown["blobs"][0].is_string());
            return Ok(());
        };
        let (shown, json) = (client.whole(shown).await?, dir.join(name).with_extension("json"));
        fs::write(&json, format!("{:#}\n", shown["value"]))
            .with_context(|| format!("cannot save {}", json.display()))?;
        let pointers = Vec::<String>::deserialize(&shown["blobs"])?;
        for (path, blob) in files(&dir.join(name), &shown["value"], &pointers, "bytes") {
            let download =
                async { write_blob(&path, blob, client.blob_of(&shown, blob).await?).await };
            download.await.with_context(|| format!("cannot save {}", path.display()))?;
        }
        let more = format!(", and {} file(s) in {}", pointers.len(), dir.join(name).display());
        say(format_args!(
            "Saved {}{}",
            json.display(),
            if pointers.is_empty() { "" } else { &more }
        ));
        Ok(())
    }

    /// Saves the bytes of a local call's result. Each is in `from`, in a file named by its id.
    pub fn save_local(&self, result: &Value, pointers: &[String], from: &Path) -> Result<()> {
        let Some(dir) = &self.save else {
            hint_at_save("The result", !pointers.is_empty());
            return Ok(());
        };
        for (path, shown) in files(dir, result, pointers, "result") {
            let copy = || {
                let mut bytes = File::open(from.join(id_of(shown)?))?;
                anyhow::Ok(std::io::copy(&mut bytes, &mut create(&path, shown)?)?)
            };
            copy().with_context(|| format!("cannot save {}", path.display()))?;
        }
        say(format_args!("Saved {} file(s) in {}", pointers.len(), dir.display()));
        Ok(())
    }
}

impl Client {
    /// Returns a shown value whole, or as its preview if no more is on record.
    pub async fn whole(&self, shown: &Value) -> Result<Value> {
        match shown["url"].as_str().filter(|_| shown["complete"] == false) {
            Some(path) => self.read(self.follow(path).await?).await,
            None => Ok(shown.clone()),
        }
    }

    /// Writes each blob of a shown value to a file in `dir`, named by its id.
    pub async fn download_blobs(&self, shown: &Value, dir: &Path) -> Result<()> {
        for (id, pointer) in Vec::<String>::deserialize(&shown["blobs"])?.iter().enumerate() {
            let blob = shown["value"].pointer(pointer).unwrap_or(&Value::Null);
            let response = self.blob_of(shown, blob).await?;
            write_blob(&dir.join(id.to_string()), &Value::Null, response).await?;
        }
        Ok(())
    }

    async fn blob_of(&self, shown: &Value, blob: &Value) -> Result<Response> {
        let below = shown["blobs_url"].as_str().context("the value has no `blobs_url`")?;
        self.follow(&format!("{below}/{}", id_of(blob)?)).await
    }

    /// Gets a path that an answer has given.
    async fn follow(&self, link: &str) -> Result<Response> {
        let (path, query) = link.split_once('?').map_or((link, None), |(a, b)| (a, Some(b)));
        let mut url = self.url_of(&Vec::from_iter(path.split('/').skip(1)));
        url.set_query(query);
        self.at_an_agent(url, |url| self.http.get(url)).await
    }
}

fn hint_at_save(what: &str, has_bytes: bool) {
    if has_bytes {
        say(format_args!("{what} holds bytes; --save DIR writes them to files"));
    }
}

fn id_of(blob: &Value) -> Result<&str> {
    blob["$blob"].as_str().context("the value lacks a blob")
}

/// Returns each blob of a value, with the file in `dir` that it goes to. A value that is all bytes
/// goes to the file `whole`.
fn files<'a>(
    dir: &Path,
    value: &'a Value,
    pointers: &[String],
    whole: &str,
) -> Vec<(PathBuf, &'a Value)> {
    let blobs = pointers.iter().map(|pointer| value.pointer(pointer).unwrap_or(&Value::Null));
    file_names(value, pointers, whole).into_iter().map(|file| dir.join(file)).zip(blobs).collect()
}

async fn write_blob(path: &Path, shown: &Value, mut response: Response) -> Result<()> {
    let mut file = create(path, shown)?;
    while let Some(chunk) = response.chunk().await? {
        file.write_all(&chunk)?;
    }
    Ok(())
}

/// Creates a blob's file, with the header that an array needs.
fn create(path: &Path, shown: &Value) -> Result<File> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let mut file = File::create(path)?;
    file.write_all(&npy_header(shown).unwrap_or_default())?;
    Ok(file)
}

/// Returns a file name for each blob: its place in the output, or the `name` of a `{name, data}`.
/// No name leaves the folder or is given twice.
fn file_names(output: &Value, pointers: &[String], whole: &str) -> Vec<PathBuf> {
    let wanted: Vec<PathBuf> =
        pointers.iter().map(|pointer| file_name(output, pointer, whole)).collect();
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

fn file_name(output: &Value, pointer: &str, whole: &str) -> PathBuf {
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
    let mut path: PathBuf = path.unwrap_or(whole.into());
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
        let names = file_names(&output, &cases.map(|case| case.0.to_owned()), "output");
        assert_eq!(names, cases.map(|case| PathBuf::from(case.1)));
    }
}
