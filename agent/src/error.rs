//! Why an agent cannot start, or must stop.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Runtime(#[from] levada_runtime::Error),
    #[error(
        "this node is in no cluster yet; give it --join and a token from `levada token create --role join`"
    )]
    NotAMember,
    #[error("that is not a join token; `levada token create --role join` makes one")]
    NotAJoinToken,
    #[error(
        "the join token is for another cluster than this data folder, which may hold the only copy of its runs; start without --join to stay in the old cluster, or with a new --data-dir to join the other"
    )]
    OtherCluster,
    #[error("cannot join the controller at {controller}: {cause}")]
    Join { controller: String, cause: io::Error },
    #[error("--store-floor leaves nothing of --memory for functions")]
    FloorTooHigh,
    #[error(
        "the journal in {} has lost data: {damage}; restore it from a backup, or copy it and start once with --salvage-journal to go on without that",
        path.display()
    )]
    Damaged { path: PathBuf, damage: String },
    #[error("the controller refuses: {0}")]
    Refused(String),
}
