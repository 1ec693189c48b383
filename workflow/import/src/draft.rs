//! The folder that is being written, and the spelling of its names and expressions.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use levada_workflow::pack::Pack;
use levada_workflow::{FILE_NAME, Workflow, is_reserved};
use serde_json::{Map, Value, json};

use crate::{Imported, Scales};

const STAND_IN: &str = "stand_in";
/// The longest name that is made. It leaves room for a number.
const MAX_NAME_BYTES: usize = 90;

pub(crate) struct Draft {
    pub name: String,
    pub scales: Scales,
    pub functions: Map<String, Value>,
    pub steps: Vec<Value>,
    pub output: Map<String, Value>,
    /// The files by path, each with whether it is executable, and its contents.
    pub files: BTreeMap<PathBuf, (bool, Vec<u8>)>,
    pub warnings: Vec<String>,
    ids: BTreeSet<String>,
}

/// What a task with no code does.
#[derive(Default)]
pub(crate) struct StandIn {
    pub seconds: f64,
    /// The inputs that no step writes, and that the task makes up itself, as keys and sizes.
    pub makes_up: Vec<(String, f64)>,
    pub writes: Vec<(String, f64)>,
    pub reads: Vec<String>,
    /// The lists that it writes, as keys and numbers of items.
    pub lists: Vec<(String, u32)>,
    /// The ids of the steps that it reads from.
    pub after: Vec<String>,
    pub calls: u32,
}

impl Draft {
    pub fn new(name: &str, scales: Scales) -> Self {
        Self {
            name: name.into(),
            scales,
            functions: Map::new(),
            steps: Vec::new(),
            output: Map::new(),
            files: BTreeMap::new(),
            warnings: Vec::new(),
            ids: BTreeSet::new(),
        }
    }

    /// Returns a new, unique identifier that resembles `name`.
    pub fn id(&mut self, name: &str) -> String {
        let mut stem = word(name, '_');
        if is_reserved(&stem) || !stem.starts_with(|c: char| c.is_ascii_alphabetic()) {
            stem.insert_str(0, "step_");
        }
        let id = if self.ids.contains(&stem) { format!("{stem}_{}", self.ids.len()) } else { stem };
        if self.ids.insert(id.clone()) { id } else { self.id(&format!("x{id}")) }
    }

    /// Returns the step that runs a stand-in, without an id.
    pub fn stand_in(&mut self, task: StandIn) -> Result<Value> {
        self.functions
            .entry(STAND_IN)
            .or_insert_with(|| json!({"handler": "stand_in.run", "timeout": "30d"}));
        self.files
            .entry("stand_in.py".into())
            .or_insert_with(|| (false, include_bytes!("../python/stand_in.py").into()));
        let amounts =
            task.makes_up.iter().chain(&task.writes).map(|file| file.1).chain([task.seconds]);
        ensure!(amounts.into_iter().all(|amount| amount >= 0.0), "a time or a size is negative");
        let seconds = (task.seconds * self.scales.time * 1e6).round() / 1e6;
        let size = |bytes: f64| (bytes * self.scales.size).round() as u64;
        let sizes = |files: &[(String, f64)]| {
            files.iter().map(|(key, bytes)| (literal(key), size(*bytes))).collect()
        };
        let mut with = json!({"seconds": seconds});
        let optional: [(&str, Value); 5] = [
            ("after", task.after.iter().map(|id| expression(id)).collect()),
            ("reads", task.reads.iter().map(|key| literal(key)).collect()),
            ("makes_up", sizes(&task.makes_up)),
            ("writes", sizes(&task.writes)),
            ("lists", task.lists.iter().map(|(key, count)| (literal(key), *count)).collect()),
        ];
        optional
            .into_iter()
            .filter(|(_, value)| !is_empty(value))
            .for_each(|(key, value)| with[key] = value);
        let bytes = task.writes.iter().map(|file| size(file.1)).fold(0, u64::saturating_add);
        Ok(
            json!({"call": STAND_IN, "with": with, "estimate": estimate(seconds, bytes, task.calls)}),
        )
    }

    pub fn finish(mut self) -> Result<Imported> {
        let name = Some(word(&self.name, '-'))
            .filter(|name| !name.is_empty())
            .unwrap_or("imported".into());
        let file = json!({"name": name, "functions": self.functions, "steps": self.steps, "output": self.output});
        let notes = self.warnings.iter().map(|warning| {
            format!("# Not carried over: {}\n", warning.replace(char::is_control, " "))
        });
        let yaml = notes.collect::<String>() + &serde_saphyr::to_string(&file)?;
        let workflow = Workflow::parse(&yaml, FILE_NAME.as_ref())
            .context("it does not make a valid workflow")?;
        self.files.insert(FILE_NAME.into(), (false, yaml.into_bytes()));
        let files = self
            .files
            .into_iter()
            .map(|(name, (is_executable, contents))| (name, is_executable, contents));
        Ok(Imported { workflow, pack: Pack::of_files(files)?, warnings: self.warnings })
    }
}

pub(crate) fn word(name: &str, joint: char) -> String {
    let pieces = name
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|piece| !piece.is_empty());
    pieces.collect::<Vec<_>>().join(&joint.to_string()).chars().take(MAX_NAME_BYTES).collect()
}

pub(crate) fn is_empty(value: &Value) -> bool {
    *value == json!([]) || *value == json!({})
}

pub(crate) fn estimate(seconds: f64, bytes: u64, calls: u32) -> Value {
    let mut estimate = json!({"time": seconds});
    (bytes > 0).then(|| estimate["size"] = format!("{bytes}B").into());
    (calls > 1).then(|| estimate["calls"] = calls.into());
    estimate
}

/// Returns the step with `id`, and `needs` if there are any, before its other keys.
pub(crate) fn named(id: &str, needs: &[&str], step: Value) -> Value {
    let head = [("id".to_owned(), json!(id)), ("needs".to_owned(), json!(needs))];
    let rest = if let Value::Object(entries) = step { entries } else { Map::new() };
    head.into_iter().filter(|(_, value)| !is_empty(value)).chain(rest).collect()
}

pub(crate) fn expression(code: &str) -> Value {
    format!("${{ {code} }}").into()
}

/// Escapes text, so that it is not taken for an expression.
pub(crate) fn literal(text: &str) -> String {
    text.replace("${", "$${")
}

pub(crate) fn quoted(text: &str) -> String {
    json!(text).to_string()
}

/// Returns the CEL that selects a key: `.key`, or with `maybe` `.?key`.
pub(crate) fn field(key: &str, maybe: bool) -> String {
    let is_plain = word(key, '_') == key
        && key.starts_with(|c: char| c.is_ascii_alphabetic())
        && !is_reserved(key);
    let mark = if maybe { "?" } else { "" };
    if is_plain { format!(".{mark}{key}") } else { format!("[{mark}{}]", quoted(key)) }
}

/// Returns the CEL for a key's value from the last of these steps that wrote it, or else
/// `otherwise`.
pub(crate) fn latest<'a>(
    key: &str,
    writers: impl Iterator<Item = &'a str>,
    otherwise: String,
) -> String {
    writers
        .fold(otherwise, |earlier, id| format!("{id}.?put{}.orValue({earlier})", field(key, true)))
}
