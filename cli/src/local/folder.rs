//! Tells when a workflow's folder has changed.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use sha2::{Digest, Sha256};
use walkdir::{DirEntry, WalkDir};

pub fn short_hash(bytes: &[u8]) -> String {
    hex::encode(&Sha256::digest(bytes)[..6])
}

/// From the names, sizes and times of its files, so that large data is not read.
pub fn fingerprint(dir: &Path) -> String {
    let mut facts = Vec::new();
    let entries = WalkDir::new(dir).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| entry.depth() == 0 || !is_clutter(entry)).flatten() {
        if let Some(file) = entry.path().metadata().ok().filter(|metadata| metadata.is_file()) {
            facts.extend_from_slice(entry.path().as_os_str().as_bytes());
            facts.extend(
                [file.size() as i64, file.mtime(), file.mtime_nsec()]
                    .map(i64::to_le_bytes)
                    .concat(),
            );
        }
    }
    short_hash(&facts)
}

fn is_clutter(entry: &DirEntry) -> bool {
    let name = entry.file_name().as_bytes();
    name.starts_with(b".") || name == b"__pycache__" || entry.path().join("pyvenv.cfg").exists()
}
