//! The agent's end of a long-lived instance, in either protocol.

use std::io;

use levada_engine::{Call, Outcome};
use levada_proto::Failure;
use tokio::net::UnixListener;

use super::conversation::Conversation;
use super::lambda::Lambda;
use super::output::Output;
use super::wire::{ClosedAside, Socket};

/// Must outlive the instance's processes.
pub(super) enum Line {
    Native(Box<Native>),
    Lambda(Lambda),
}

pub(super) struct Native {
    listener: Option<ClosedAside<UnixListener>>,
    socket: Option<Socket>,
    conversation: Conversation,
    init: serde_json::Value,
    /// The instance kills itself when this closes, which would hide how it really ended.
    lifeline: Option<io::PipeWriter>,
}

impl Line {
    pub fn native(
        listener: UnixListener,
        conversation: Conversation,
        init: serde_json::Value,
    ) -> Self {
        let listener = Some(ClosedAside::new(listener));
        Self::Native(Box::new(Native {
            listener,
            socket: None,
            conversation,
            init,
            lifeline: None,
        }))
    }

    /// Returns when the instance has loaded, or has failed to. `pid` is its first process.
    pub async fn open(
        &mut self,
        pid: Option<u32>,
        max_return_bytes: usize,
        output: &Output,
    ) -> io::Result<Result<(), Box<Failure>>> {
        let Native { listener, socket, conversation: _, init, lifeline } = match self {
            Self::Native(native) => &mut **native,
            Self::Lambda(lambda) => return lambda.open(pid).await,
        };
        let (stream, _) = listener.take().ok_or(io::ErrorKind::NotConnected)?.accept().await?;
        let (theirs, ours) = io::pipe()?;
        *lifeline = Some(ours);
        Conversation::open(
            socket.insert(Socket::new(stream, max_return_bytes)),
            init.take(),
            [theirs.into(), output.inlet()?],
        )
        .await
    }

    /// Returns when an idle instance has hung up or spoken out of turn. Cancel-safe.
    pub async fn disturbed(&mut self) {
        if let Self::Native(native) = self
            && let Some(socket) = &mut native.socket
        {
            return socket.disturbed().await;
        }
        std::future::pending().await
    }

    /// An error is the end of the instance.
    pub async fn call(&mut self, call: &Call) -> io::Result<Outcome> {
        match self {
            Self::Native(native) => {
                native
                    .conversation
                    .call(native.socket.as_mut().ok_or(io::ErrorKind::NotConnected)?, call)
                    .await
            }
            Self::Lambda(lambda) => Box::pin(lambda.call(call)).await,
        }
    }

    /// Gives whether the function may have begun its latest call.
    pub fn hang_up(&mut self) -> bool {
        match self {
            Self::Native(native) => {
                native.socket = None;
                native.conversation.delivered
            }
            Self::Lambda(lambda) => lambda.delivered,
        }
    }
}
