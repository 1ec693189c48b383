//! One of a cgroup's files. Its errors name it.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub(crate) struct Control {
    file: File,
    path: PathBuf,
}

impl Control {
    pub(crate) fn to_read(dir: &Path, name: &str) -> io::Result<Control> {
        Control::open(dir.join(name), true, false)
    }

    pub(crate) fn to_write(dir: &Path, name: &str) -> io::Result<Control> {
        Control::open(dir.join(name), false, true)
    }

    pub(crate) fn to_read_and_write(dir: &Path, name: &str) -> io::Result<Control> {
        Control::open(dir.join(name), true, true)
    }

    fn open(path: PathBuf, read: bool, write: bool) -> io::Result<Control> {
        let opened = File::options().read(read).write(write).open(&path);
        Ok(Control { file: opened.map_err(failed("open", &path))?, path })
    }

    /// The number that is all of the file.
    pub(crate) fn number(&self) -> io::Result<u64> {
        self.parse(|text| text.trim().parse().ok())
    }

    /// The number on the line that `key` begins.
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
        self.file.write_all_at(value.to_string().as_bytes(), 0).map_err(failed("write", &self.path))
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

pub(crate) fn set(dir: &Path, name: &str, value: impl Display) -> io::Result<()> {
    Control::to_write(dir, name)?.set(value)
}

/// For a file that some kernels are built without.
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
