//! The FIFO that carries a container's stdout and stderr.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, mkfifoat};
use tokio::net::unix::pipe;

const NAME: &str = "output";

/// Kept until containerd's shim has opened it. Dropping it unlinks it, and leaves the shim as the
/// only writer.
pub(super) struct Fifo {
    path: PathBuf,
    dir: File,
    /// With no writer at all, the receiver would see the end before the start.
    _writer: pipe::Sender,
}

impl Fifo {
    pub(super) fn create(instance_dir: &Path) -> io::Result<(Fifo, pipe::Receiver)> {
        let dir = File::open(instance_dir)?;
        let path = instance_dir.join(NAME);
        mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR)?;
        let options = pipe::OpenOptions::new();
        let ends = options
            .open_receiver(&path)
            .and_then(|receiver| Ok((options.open_sender(&path)?, receiver)));
        let (writer, receiver) = ends.inspect_err(|_| drop(fs::remove_file(&path)))?;
        Ok((Fifo { path, dir, _writer: writer }, receiver))
    }

    /// The shim parses this as a URL, and so refuses some paths.
    pub(super) fn address(&self) -> String {
        match self.path.to_str() {
            Some(path) if !path.contains(|c: char| c == '%' || c.is_control()) => path.into(),
            _ => format!("/proc/{}/fd/{}/{NAME}", std::process::id(), self.dir.as_raw_fd()),
        }
    }
}

impl Drop for Fifo {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
