//! Why the controller refused or failed a request.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Conflict(String),
    #[error("it cannot start on node {node}: {cause}")]
    Refused { node: String, cause: String },
    #[error("no node can run `{function}`: {causes}. An agent's --config file says what it offers")]
    Unfit { function: String, causes: String },
    #[error("no node is up to take work; `levada nodes` shows them")]
    NoNodes,
    #[error("a node went down meanwhile; try again")]
    NodeLost,
    #[error(
        "the controller lost its lead meanwhile, so the change may or may not have been made; try again"
    )]
    Deposed,
    #[error("no workflow `{0}` is deployed")]
    UnknownWorkflow(String),
    #[error("no node is named {0}; `levada nodes` shows them")]
    UnknownNode(String),
    #[error("no token has the id {0}; `levada token list` shows them")]
    UnknownToken(String),
    #[error("no secret is named {0}; `levada secret list` shows them")]
    UnknownSecret(String),
    #[error("the join token is wrong or has expired; `levada token create --role join` makes one")]
    BadJoinToken,
    #[error("the token is wrong or has expired; `levada token create --role controller` makes one")]
    BadControllerToken,
    #[error(
        "this node was removed from the cluster; keep its data folder, which has the only copy of its runs, and join as a new node with another --data-dir"
    )]
    Removed,
    #[error(
        "the controller was restored, and has since given this node's id to {0}; keep this data folder, which has the only copy of its runs, and join as a new node with another --data-dir"
    )]
    IdTaken(String),
}
