//! Small files in a daemon's data folder: JSON with a format number, replaced whole.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The format number of every file here. Raise it, and migrate in `load`, when `serde`'s defaults
/// cannot cover a change.
const FORMAT: u32 = 1;

/// The name of the lock file, which also marks a data folder.
pub const LOCK_FILE: &str = "levada.lock";

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    contents: T,
}

/// Makes a private data folder, and keeps other processes out of it until the file is dropped.
pub fn lock(dir: &Path) -> io::Result<File> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    let file =
        made.and_then(|()| File::create(dir.join(LOCK_FILE))).map_err(at("write to", dir))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(at("lock", dir)(error)),
        Err(TryLockError::WouldBlock) => {
            Err(at("use", dir)(io::Error::other("another levada is using it")))
        }
    }
}

pub fn load<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let read = || {
        let text = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            text => text?,
        };
        if serde_json::from_slice::<Envelope<&RawValue>>(&text)?.format > FORMAT {
            return Err(io::Error::other("a newer Levada wrote it"));
        }
        Ok(Some(serde_json::from_slice::<Envelope<T>>(&text)?.contents))
    };
    read().map_err(at("read", path))
}

pub fn save(path: &Path, contents: &impl Serialize) -> io::Result<()> {
    replace(path, &serde_json::to_vec(&Envelope { format: FORMAT, contents })?)
}

/// Replaces a file atomically: after a crash it is the old one or the new one. Only its owner can
/// read it.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let write = || {
        let dir = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        fs::create_dir_all(dir)?;
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(dir)?.sync_all()
    };
    write().map_err(at("write", path))
}

/// Adds the operation and the path to an error.
pub fn at(doing: &str, path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot {doing} {}: {error}", path.display()))
}
