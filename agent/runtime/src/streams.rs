//! The agent's ends of an instance's standard streams.

use tokio::net::unix::pipe;

/// The pipes to an instance's stdin and from its stdout.
pub type Pipes = (pipe::Sender, pipe::Receiver);

/// The pipe with all else that an instance prints, and its `Pipes` if it has them.
pub(crate) type Streams = (pipe::Receiver, Option<Pipes>);
