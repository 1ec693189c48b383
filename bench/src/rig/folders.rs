//! The workflows' folders, and edited copies of them.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use levada_workflow::FILE_NAME;
use serde_json::{Value, json};
use tempfile::TempDir;

/// One of `bench/workflows`, unless it is a whole path.
pub fn folder(workflow: impl AsRef<Path>) -> PathBuf {
    Path::new(crate::SOURCES).join("workflows").join(workflow)
}

/// `/tmp` is often in memory, where durable runs would cost less than they do in use.
pub fn scratch_on_disk() -> Result<TempDir> {
    let parent = env::var_os("TMPDIR").unwrap_or_else(|| "/var/tmp".into());
    TempDir::with_prefix_in("levada-bench-", parent).context("could not make a data directory")
}

pub struct Variant(TempDir);

impl Variant {
    /// Copies the files of a workflow, and edits its `levada.yaml`.
    pub fn of(workflow: impl AsRef<Path>, edit: impl FnOnce(&mut Value)) -> Result<Self> {
        let copy = TempDir::with_prefix("levada-bench-")?;
        for entry in fs::read_dir(folder(workflow))? {
            let entry = entry?;
            if entry.file_type()?.is_file() {
                fs::copy(entry.path(), copy.path().join(entry.file_name()))?;
            }
        }
        let path = copy.path().join(FILE_NAME);
        let mut file = serde_saphyr::from_str(&fs::read_to_string(&path)?)?;
        edit(&mut file);
        fs::write(path, serde_saphyr::to_string(&file)?)?;
        Ok(Self(copy))
    }

    pub fn with_durability(workflow: &str, name: &str, durability: &str) -> Result<Self> {
        Self::of(workflow, |file| {
            (file["name"], file["durability"]) = (name.into(), durability.into())
        })
    }

    /// As `chain10`, with that many steps. If `apart`, its two functions may not share a node.
    pub fn chain(name: &str, steps: u64, apart: bool) -> Result<Self> {
        let step = |number: u64| {
            let x = number.checked_sub(1).map_or("input.x".into(), |before| format!("s{before}"));
            let function = ["even", "odd"][number as usize % 2];
            json!({"id": format!("s{number}"), "call": function, "with": {"x": format!("${{ {x} }}")}})
        };
        Self::of("chain10", |file| {
            (file["name"], file["steps"]) = (name.into(), (0..steps).map(step).collect());
            if apart {
                file["functions"]["even"]["avoid"] = json!(["odd"]);
            }
        })
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().expect("TMPDIR is text")
    }
}
