//! The FIFOs that carry a container's streams.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, mkfifoat};
use tokio::net::unix::pipe;

const STDIN: &str = "stdin";
const STDOUT: &str = "stdout";
/// The FIFO for stderr, and for stdout unless that has its own.
const OUTPUT: &str = "output";

/// A container's FIFOs, kept until containerd's shim has opened them. Dropping this unlinks them,
/// and leaves the shim as the only writer.
pub(super) struct Fifos {
    path: PathBuf,
    dir: File,
    has_pipes: bool,
    /// Writers that are only held, since a receiver with none would see the end of the stream at
    /// once.
    writers: Vec<pipe::Sender>,
}

impl Fifos {
    /// Creates the FIFOs. Also returns a receiver of the output, and one of stdout if that is
    /// separate.
    pub(super) fn create(
        instance_dir: &Path,
        has_pipes: bool,
    ) -> io::Result<(Fifos, pipe::Receiver, Option<pipe::Receiver>)> {
        let mut fifos = Fifos {
            path: instance_dir.into(),
            dir: File::open(instance_dir)?,
            has_pipes,
            writers: Vec::new(),
        };
        has_pipes.then(|| fifos.make(STDIN)).transpose()?;
        let (output, stdout) =
            (fifos.listen(OUTPUT)?, has_pipes.then(|| fifos.listen(STDOUT)).transpose()?);
        Ok((fifos, output, stdout))
    }

    /// Returns the paths of stdin, stdout and stderr, for containerd.
    pub(super) fn addresses(&self) -> [String; 3] {
        match self.has_pipes {
            true => [STDIN, STDOUT, OUTPUT].map(|name| self.address(name)),
            false => [String::new(), self.address(OUTPUT), self.address(OUTPUT)],
        }
    }

    /// Opens stdin for writing. Fails until the shim has opened it for reading.
    pub(super) fn open_stdin(&self) -> io::Result<pipe::Sender> {
        pipe::OpenOptions::new().open_sender(self.path.join(STDIN))
    }

    fn make(&self, name: &str) -> io::Result<PathBuf> {
        let path = self.path.join(name);
        mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR)?;
        Ok(path)
    }

    fn listen(&mut self, name: &str) -> io::Result<pipe::Receiver> {
        let (path, options) = (self.make(name)?, pipe::OpenOptions::new());
        let receiver = options.open_receiver(&path)?;
        self.writers.push(options.open_sender(&path)?);
        Ok(receiver)
    }

    /// Returns a FIFO's path in a form that the shim takes. The shim parses it as a URL, and so
    /// refuses some paths.
    fn address(&self, name: &str) -> String {
        match self.path.to_str() {
            Some(path) if !path.contains(|c: char| c == '%' || c.is_control()) => {
                format!("{path}/{name}")
            }
            _ => format!("/proc/{}/fd/{}/{name}", std::process::id(), self.dir.as_raw_fd()),
        }
    }
}

impl Drop for Fifos {
    fn drop(&mut self) {
        [STDIN, STDOUT, OUTPUT].iter().for_each(|name| drop(fs::remove_file(self.path.join(name))));
    }
}
