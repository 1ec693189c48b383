//! The digests of a version's images. They lie in its pack, so its id covers them, and whatever has
//! the pack runs the same images.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::Path;

use crate::Workflow;

pub(super) const FILE: &str = ".levada-images.json";

/// Each image's name with its digest, by the name that `levada.yaml` gives. The default image's
/// name is empty.
pub type PinnedImages = BTreeMap<String, String>;

impl Workflow {
    /// Returns the image of each function that a step calls, named as in [`PinnedImages`].
    pub fn images(&self) -> impl Iterator<Item = &str> {
        let called = self.graph.calls().map(|(_, call)| &self.functions[call.function]);
        called.map(|function| function.image.as_deref().unwrap_or_default())
    }
}

/// Reads the images of an unpacked version. A version that ran in no container has none.
pub fn pinned_images(folder: &Path) -> io::Result<PinnedImages> {
    match fs::read(folder.join(FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(PinnedImages::new()),
        json => Ok(serde_json::from_slice(&json?)?),
    }
}
