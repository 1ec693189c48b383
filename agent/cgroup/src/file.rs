//! Reads and writes a cgroup's control files, with errors that name the file.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub(crate) struct ControlFile {
    file: File,
    path: PathBuf,
}

impl ControlFile {
    pub(crate) fn to_read(dir: &Path, name: &str) -> io::Result<ControlFile> {
        ControlFile::open(dir.join(name), true, false)
    }

    pub(crate) fn to_write(dir: &Path, name: &str) -> io::Result<ControlFile> {
        ControlFile::open(dir.join(name), false, true)
    }

    pub(crate) fn to_read_and_write(dir: &Path, name: &str) -> io::Result<ControlFile> {
        ControlFile::open(dir.join(name), true, true)
    }

    fn open(path: PathBuf, read: bool, write: bool) -> io::Result<ControlFile> {
        let opened = File::options().read(read).write(write).open(&path);
        Ok(ControlFile { file: opened.map_err(failed("open", &path))?, path })
    }

    /// Reads the number that is the whole file.
    pub(crate) fn number(&self) -> io::Result<u64> {
        self.parse(|text| text.trim().parse().ok())
    }

    /// Reads the number on the line that begins with `key`.
    pub(crate) fn field(&self, key: &str) -> io::Result<u64> {
        self.parse(|text| {
            text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
        })
    }

    fn parse(&self, find: impl Fn(&str) -> Option<u64>) -> io::Result<u64> {
        let mut buffer = [0; 512];
        let length = self.file.read_at(&mut buffer, 0).map_err(failed("read", &self.path))?;
        let found = str::from_utf8(&buffer[..length]).ok().and_then(find);
        found.ok_or_else(|| failed("find a number in", &self.path)(io::ErrorKind::InvalidData))
    }

    pub(crate) fn set(&self, value: impl Display) -> io::Result<()> {
        self.write(&value.to_string())
    }

    /// Replaces the file's contents. Allocates nothing unless it fails.
    pub(crate) fn write(&self, text: &str) -> io::Result<()> {
        self.file.write_all_at(text.as_bytes(), 0).map_err(failed("write", &self.path))
    }
}

impl AsFd for ControlFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

pub(crate) fn set(dir: &Path, name: &str, value: impl Display) -> io::Result<()> {
    ControlFile::to_write(dir, name)?.set(value)
}

/// Writes a file, unless this kernel was built without it.
pub(crate) fn set_if_present(dir: &Path, name: &str, value: impl Display) -> io::Result<()> {
    match set(dir, name, value) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// Adds the operation and the path to an error, and keeps its kind.
pub(crate) fn failed<E: Into<io::Error>>(verb: &str, path: &Path) -> impl Fn(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("cannot {verb} {}: {error}", path.display()))
    }
}
