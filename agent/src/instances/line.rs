//! The agent's end of a long-lived instance, in either protocol.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use levada_engine::{Call, Outcome};
use levada_proto::Failure;
use tokio::net::UnixListener;

use super::conversation::Conversation;
use super::desk::{Desk, Turn};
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
    /// The instance's ends of its desk, until they are sent.
    desk_files: Vec<OwnedFd>,
    /// The instance kills itself when this closes, which would hide how it really ended.
    lifeline: Option<io::PipeWriter>,
}

impl Line {
    pub fn native(
        listener: UnixListener,
        conversation: Conversation,
        init: serde_json::Value,
        desk_files: Vec<OwnedFd>,
    ) -> Self {
        let listener = Some(ClosedAside::new(listener));
        Self::Native(Box::new(Native {
            listener,
            socket: None,
            conversation,
            init,
            desk_files,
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
        let Native { listener, socket, conversation: _, init, desk_files, lifeline } = match self {
            Self::Native(native) => &mut **native,
            Self::Lambda(lambda) => return lambda.open(pid).await,
        };
        let (stream, _) = listener.take().ok_or(io::ErrorKind::NotConnected)?.accept().await?;
        let (theirs, ours) = io::pipe()?;
        *lifeline = Some(ours);
        let files = [theirs.into(), output.inlet()?].into_iter().chain(desk_files.drain(..));
        let socket = socket.insert(Socket::new(stream, max_return_bytes));
        Conversation::open(socket, init.take(), files.collect()).await
    }

    fn conversation(&self) -> Option<&Conversation> {
        if let Self::Native(native) = self { Some(&native.conversation) } else { None }
    }

    pub fn desk(&self) -> Option<Arc<Desk>> {
        self.conversation()?.desk.clone()
    }

    /// Those are named on the socket, before a call.
    pub fn has_buffers_to_forget(&self) -> bool {
        self.conversation().is_some_and(Conversation::may_have_freed)
    }

    /// The latest call, by the instance's own clock: without the time that it waited for the agent.
    pub fn took(&self) -> Option<Duration> {
        self.conversation()?.took
    }

    /// An instance answers in a slot only if it has left nothing in its output's pipe.
    pub fn may_have_printed(&self) -> bool {
        self.conversation().is_none_or(|conversation| !conversation.was_in_slot)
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

    /// Sends the call, unless it has a turn. None if it was skipped. An error is the end of the instance.
    pub async fn call(&mut self, call: &Call, turn: Option<Turn>) -> io::Result<Option<Outcome>> {
        match self {
            Self::Native(native) => {
                let socket = native.socket.as_mut().ok_or(io::ErrorKind::NotConnected)?;
                native.conversation.call(socket, call, turn).await
            }
            Self::Lambda(lambda) => Box::pin(lambda.call(call)).await.map(Some),
        }
    }

    /// Gives whether the function may have begun its latest call.
    pub fn hang_up(&mut self) -> bool {
        match self {
            Self::Native(native) => {
                native.socket = None;
                native.conversation.was_delivered()
            }
            Self::Lambda(lambda) => lambda.delivered,
        }
    }
}
