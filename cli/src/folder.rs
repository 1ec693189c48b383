//! A workflow's folder as a user names it: Levada's own, or FaaSFlow's.

use std::path::Path;

use anyhow::Result;
use levada_import::{Imported, Scales};
use levada_workflow::Workflow;
use levada_workflow::pack::{Listing, Pack};
use tempfile::TempDir;

use crate::commands::Usage;
use crate::progress::say;

/// Loads a folder's workflow. Also returns its pack if the folder had to be imported.
pub fn load(dir: &Path) -> Result<(Workflow, Option<Pack>)> {
    if !levada_import::is_faasflow(dir) {
        return Ok((Workflow::load(dir)?, None));
    }
    let Imported { workflow, pack, .. } = import(dir, Scales::default())?;
    Ok((workflow, Some(pack)))
}

pub fn warn_of(workflow: &Workflow) {
    workflow.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
}

/// A workflow's pack, with what is in it.
pub struct Packed {
    pub workflow: Workflow,
    pub pack: Pack,
    pub listing: Listing,
    /// The folder that `listing` is of, if that was made by an import.
    pub imported: Option<TempDir>,
}

pub fn pack(dir: &Path) -> Result<Packed> {
    let (workflow, pack) = load(dir)?;
    let unpack = |pack: Pack| {
        let folder = tempfile::tempdir()?;
        Pack::unpack(&pack.into_bytes(), folder.path()).map(|()| folder)
    };
    let imported = pack.map(unpack).transpose()?;
    let dir = imported.as_ref().map_or(dir, TempDir::path);
    let files = workflow.functions.iter().flat_map(|function| &function.files);
    let placed: Vec<_> =
        files.map(|file| file.from.strip_prefix(".").unwrap_or(&file.from)).collect();
    let usage = |error: std::io::Error| Usage(error.to_string());
    let listing = Listing::of(dir, &placed).map_err(usage)?;
    let pack = Pack::of_folder(dir, &listing).map_err(usage)?;
    Ok(Packed { workflow, pack, listing, imported })
}

pub fn import(source: &Path, scales: Scales) -> Result<Imported> {
    let imported =
        levada_import::import(source, scales).map_err(|error| Usage(format!("{error:#}")))?;
    imported
        .warnings
        .iter()
        .for_each(|warning| say(format_args!("warning: not carried over: {warning}")));
    Ok(imported)
}
