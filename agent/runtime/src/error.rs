use std::path::{Path, PathBuf};

/// What went wrong. `Display` holds the whole cause, so there is no `source` to walk.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot find `python3` on PATH; install Python 3, or add its folder to PATH")]
    FindPython,
    #[error("cannot run {} in {}: {cause}; check that both exist and may be used", program.display(), folder.display())]
    Spawn { program: PathBuf, folder: PathBuf, cause: String },
    #[error("cannot find `{0}` on PATH; write `./{0}` for a program in the workflow's folder")]
    FindProgram(String),
    #[error("a function with no `command` runs its image's, which needs `--runtime containerd`")]
    NoCommand,
    #[error("cannot prepare {} for an instance: {cause}", path.display())]
    Prepare { path: PathBuf, cause: String },
    #[error("cannot copy {} for containers to read: {cause}; fix that, or move it out of the workflow's folder", path.display())]
    Stage { path: PathBuf, cause: String },
    #[error("cannot connect to containerd at {}: {cause}; {advice}", address.display())]
    Connect { address: PathBuf, cause: String, advice: &'static str },
    /// containerd is down or stalled. The same start may succeed later.
    #[error("containerd does not answer: {cause}; check that it is running")]
    Away { cause: String },
    #[error("cannot read the image name `{image}`: {cause}; write it like `python:3.13-slim`")]
    ParseImage { image: String, cause: String },
    #[error(
        "cannot pull {image}: {cause}; check the name, that the registry can be reached, and the \
         node's `docker login`, or load the image with `ctr --namespace levada images import`"
    )]
    Pull { image: String, cause: String },
    #[error(
        "cannot unpack {image}: {cause}; check that containerd has overlayfs and free space, or \
         remove a damaged image with `ctr --namespace levada images rm`"
    )]
    Unpack { image: String, cause: String },
    #[error(
        "cannot start a container from {image}: {cause}; check that the image can run \
         `{program}`, and see containerd's log"
    )]
    Start { image: String, program: String, cause: String },
    #[error(
        "cannot set up a container's network: {0}; it needs root, and the packages iproute2 and \
         nftables"
    )]
    Network(String),
    #[error("cannot remove the instances of {owner}: {cause}")]
    Sweep { owner: String, cause: String },
}

impl Error {
    pub(crate) fn network(cause: std::io::Error) -> Error {
        Error::Network(cause.to_string())
    }

    pub(crate) fn prepare(path: &Path, cause: impl ToString) -> Error {
        Error::Prepare { path: path.to_owned(), cause: cause.to_string() }
    }
}
