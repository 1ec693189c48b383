//! A workflow's folder as a user names it: Levada's own, or FaaSFlow's.

use std::path::Path;

use anyhow::Result;
use levada_import::{Imported, Scales};
use levada_workflow::Workflow;
use levada_workflow::pack::Pack;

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

pub fn pack(dir: &Path) -> Result<(Workflow, Pack)> {
    let (workflow, pack) = load(dir)?;
    let pack = pack.map_or_else(|| Pack::of_folder(dir), Ok);
    Ok((workflow, pack.map_err(|error| Usage(error.to_string()))?))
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
