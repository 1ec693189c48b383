//! Turns FaaSFlow's folders and WfFormat traces into Levada's.
//!
//! `flat`, `tree` and `wfformat` read a definition and write its steps on a `draft`. Every step
//! that stands for a function has the value `{put, packed}`: the keys that it wrote, as the Python
//! in `python/` makes them. `folders` finds the functions' code, and `condition` translates Python.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod condition;
mod dockerfile;
mod draft;
mod flat;
mod folders;
mod tree;
mod wfformat;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use draft::Draft;
use levada_workflow::pack::Pack;
use levada_workflow::{FILE_NAME, Workflow};
use serde::de::DeserializeOwned;

const FLAT: &str = "flat_workflow.yaml";
const TREE: &str = "workflow.yaml";
const MAX_SOURCE_BYTES: u64 = 64 << 20;

/// What a stand-in's times and sizes are multiplied by.
#[derive(Clone, Copy)]
pub struct Scales {
    pub time: f64,
    pub size: f64,
}

impl Default for Scales {
    fn default() -> Self {
        Self { time: 1.0, size: 1.0 }
    }
}

pub struct Imported {
    pub workflow: Workflow,
    pub pack: Pack,
    /// What could not be carried over.
    pub warnings: Vec<String>,
}

pub fn is_faasflow(folder: &Path) -> bool {
    !folder.join(FILE_NAME).exists() && [FLAT, TREE].iter().any(|name| folder.join(name).is_file())
}

/// Imports a FaaSFlow folder or a WfFormat file.
pub fn import(source: &Path, scales: Scales) -> Result<Imported> {
    let whole =
        source.canonicalize().with_context(|| format!("cannot read {}", source.display()))?;
    let mut draft = Draft::new(&whole.file_stem().unwrap_or_default().to_string_lossy(), scales);
    let Some(file) =
        [FLAT, TREE].map(|name| source.join(name)).into_iter().find(|file| file.is_file())
    else {
        let is_yaml = source.extension().is_some_and(|extension| extension == "yaml");
        if source.is_dir() || is_yaml {
            bail!(
                "{} is neither a folder with {FLAT} or {TREE}, nor a WfFormat file",
                source.display()
            );
        }
        wfformat::convert(&read_text(source)?, &mut draft)
            .with_context(|| format!("in {}", source.display()))?;
        return draft.finish();
    };
    let mut folders = folders::Folders::find(source, &mut draft)?;
    let converted = match file.ends_with(FLAT) {
        true => flat::convert(read_yaml(&file)?, &mut folders, &mut draft),
        false => tree::convert(&read_yaml(&file)?, &mut folders, &mut draft),
    };
    converted.with_context(|| format!("in {}", file.display()))?;
    draft.finish()
}

fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_SOURCE_BYTES + 1).read_to_string(&mut text));
    let length = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        length as u64 <= MAX_SOURCE_BYTES,
        "{} is larger than {} MiB",
        path.display(),
        MAX_SOURCE_BYTES >> 20
    );
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn read_yaml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    const MAX_NODES: usize = 2_000_000;
    let options = serde_saphyr::options! {
        strict_booleans: true,
        budget: serde_saphyr::budget! {
            enforce_alias_anchor_ratio: false,
            max_nodes: MAX_NODES,
            max_events: 3 * MAX_NODES,
            max_aliases: MAX_NODES,
            max_anchors: MAX_NODES,
        },
    };
    serde_saphyr::from_str_with_options(&read_text(path)?, options)
        .with_context(|| format!("in {}", path.display()))
}
