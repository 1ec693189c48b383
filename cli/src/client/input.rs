//! `--input` and `--file` as a request's body.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use levada_proto::Value;
use levada_proto::limits::{INPUT_BYTES, INPUT_FILES, INPUT_JSON_BYTES};
use levada_proto::value::Entries;
use reqwest::multipart::{Form, Part};
use reqwest::{RequestBuilder, header};
use walkdir::WalkDir;

use crate::commands::Usage;

#[derive(clap::Args)]
pub struct InputArguments {
    /// The run's input: JSON, a file of it, or - for stdin
    #[arg(long, value_name = "JSON|@FILE|-", default_value = "{}", allow_hyphen_values = true)]
    input: String,
    /// Set input.NAME to a file's bytes, or for a folder to a list of {name, data}
    #[arg(long = "file", value_name = "NAME=PATH", value_parser = named_path)]
    files: Vec<(String, PathBuf)>,
}

pub struct Input {
    json: Bytes,
    /// Each part's name, file name and contents, or `None` if there is no `--file`.
    files: Option<Vec<(String, Option<String>, Bytes)>>,
}

impl Input {
    /// Writes it to a folder: `input.json`, with the files' parts as numbered files that `files.json` lists.
    pub fn write_to(&self, dir: &Path) -> io::Result<()> {
        let files = self.files.as_deref().unwrap_or_default();
        for (number, (_, _, contents)) in files.iter().enumerate() {
            std::fs::write(dir.join(number.to_string()), contents)?;
        }
        let names = Vec::from_iter(files.iter().map(|(name, file_name, _)| (name, file_name)));
        std::fs::write(dir.join("files.json"), serde_json::to_vec(&names)?)?;
        std::fs::write(dir.join("input.json"), &self.json)
    }

    pub(super) fn attach_to(&self, request: RequestBuilder) -> RequestBuilder {
        let Some(files) = &self.files else {
            return request
                .header(header::CONTENT_TYPE, "application/json")
                .body(self.json.clone());
        };
        let form = Form::new().percent_encode_noop().part("input", Part::stream(self.json.clone()));
        request.multipart(files.iter().cloned().fold(form, |form, (name, file_name, contents)| {
            form.part(name, file_name.into_iter().fold(Part::stream(contents), Part::file_name))
        }))
    }
}

impl InputArguments {
    pub fn read(self) -> Result<Input, Usage> {
        let (text, source) = match (self.input.as_str(), self.input.strip_prefix('@')) {
            ("-", _) => (read_up_to(INPUT_JSON_BYTES, io::stdin()), "stdin"),
            (_, Some(path)) => {
                (File::open(path).and_then(|f| read_up_to(INPUT_JSON_BYTES, f)), path)
            }
            (text, None) => (Ok(text.into()), "--input"),
        };
        let text = text.map_err(|error| Usage(format!("cannot read {source}: {error}")))?;
        let value = Value::from_json(&text).map_err(|error| {
            let hint = Path::new(&self.input)
                .is_file()
                .then(|| format!("; for the file, write @{}", self.input));
            Usage(format!("{source}: {error}{}", hint.unwrap_or_default()))
        })?;
        match value {
            _ if self.files.is_empty() => Ok(Input { json: text.into(), files: None }),
            Value::Map(entries) => form(Entries::clone(&entries), &self.files),
            other => Err(Usage(format!(
                "with --file, the input must be a map, not {}",
                other.type_name()
            ))),
        }
    }
}

fn form(mut json: Entries, files: &[(String, PathBuf)]) -> Result<Input, Usage> {
    let mut parts = Vec::new();
    let mut room = INPUT_BYTES;
    let mut read = |path: &Path| {
        let bytes = File::open(path).and_then(|file| read_up_to(room, file));
        let bytes =
            bytes.map_err(|error| Usage(format!("cannot read {}: {error}", path.display())))?;
        room -= bytes.len();
        Ok(Bytes::from(bytes))
    };
    for (index, (name, path)) in files.iter().enumerate() {
        if json.contains_key(name.as_str()) || files[..index].iter().any(|other| other.0 == *name) {
            return Err(Usage(format!("input.{name} is given twice")));
        }
        if !path.is_dir() {
            parts.push((name.clone(), None, read(path)?));
            continue;
        }
        let listed = list(path)?;
        if listed.is_empty() {
            json.insert(name.as_str().into(), Value::list(Vec::new()));
        }
        for file in listed {
            parts.push((format!("{name}[]"), Some(file.clone()), read(&path.join(file))?));
        }
    }
    let json = Value::map(json).to_json().map_err(|error| Usage(error.to_string()))?;
    Ok(Input { json: json.text.into(), files: Some(parts) })
}

/// Lists the files in a folder and below it, except hidden ones.
fn list(folder: &Path) -> Result<Vec<String>, Usage> {
    let visible =
        |entry: &walkdir::DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b".");
    let mut names = Vec::new();
    for entry in
        WalkDir::new(folder).min_depth(1).follow_links(true).into_iter().filter_entry(visible)
    {
        let entry =
            entry.map_err(|error| Usage(format!("cannot read {}: {error}", folder.display())))?;
        if !entry.file_type().is_file() {
            continue;
        }
        let name = entry.path().strip_prefix(folder).ok().and_then(Path::to_str);
        let name = name.filter(|name| !name.contains(|c: char| c == '\\' || c.is_control()));
        names.push(name.map(str::to_owned).ok_or_else(|| {
            let path = entry.path();
            Usage(format!(
                "rename {path:?}: a name must be UTF-8, with no backslash or control character"
            ))
        })?);
        if names.len() > INPUT_FILES {
            return Err(Usage(format!("{} holds more than {INPUT_FILES} files", folder.display())));
        }
    }
    Ok(names)
}

fn read_up_to(limit: usize, source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if source.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(io::Error::other(levada_proto::limits::input_too_large()));
    }
    Ok(bytes)
}

fn named_path(text: &str) -> Result<(String, PathBuf), String> {
    let (name, path) = text.split_once('=').ok_or("write it like books=./texts")?;
    if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c)) {
        return Err("a NAME is made of letters, digits, `_`, `-` and `.`".to_owned());
    }
    Ok((name.to_owned(), path.into()))
}
