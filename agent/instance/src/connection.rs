//! The agent's end of a long-lived instance, in either protocol.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use levada_engine::{Call, Outcome};
use levada_proto::Failure;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use tokio::net::UnixListener;
use tokio::sync::Mutex;

use crate::context::ShardLink;
use crate::lambda::Lambda;
use crate::native::ring::{CallRing, Slot};
use crate::native::session::Session;
use crate::native::socket::{CONTROL, RING, Socket};
use crate::native::stream::ClosedInBackground;
use crate::output::Output;

/// A connection to an instance. It must outlive the instance's processes.
pub(crate) enum Connection {
    Native(Box<Native>),
    Lambda(Lambda),
}

pub(crate) struct Native {
    listener: Option<ClosedInBackground<UnixListener>>,
    socket: Option<Socket>,
    session: Session,
    lanes: Lanes,
    init: serde_json::Value,
    /// A pipe whose closing makes the instance kill itself. Closing it early would hide how the
    /// instance really ended.
    lifeline: Option<io::PipeWriter>,
}

pub(crate) type Lanes = Vec<Arc<Mutex<Lane>>>;

/// A further socket of a shared instance, which serves one call at a time.
pub(crate) struct Lane {
    pub socket: Option<Socket>,
    pub session: Session,
}

impl Connection {
    pub fn native(listener: UnixListener, session: Session, init: serde_json::Value) -> Self {
        let listener = Some(ClosedInBackground::new(listener));
        Self::Native(Box::new(Native {
            listener,
            socket: None,
            session,
            lanes: Vec::new(),
            init,
            lifeline: None,
        }))
    }

    /// Waits until the instance has loaded, or has failed to. `pid` is its first process.
    pub async fn open(
        &mut self,
        pid: Option<u32>,
        max_return_bytes: usize,
        output: &Output,
    ) -> io::Result<Result<(), Box<Failure>>> {
        let Native { listener, socket, session, init, lifeline, .. } = match self {
            Self::Native(native) => &mut **native,
            Self::Lambda(lambda) => return lambda.open(pid).await,
        };
        let (stream, _) = listener.take().ok_or(io::ErrorKind::NotConnected)?.accept().await?;
        let (theirs, ours) = io::pipe()?;
        *lifeline = Some(ours);
        let files = vec![theirs.into(), output.inlet()?];
        let socket = socket.insert(Socket::new(stream, max_return_bytes));
        session.open(socket, init.take(), files).await
    }

    /// Gives an instance that has loaded its control socket, if it takes one. Returns the other end.
    pub async fn open_control(&mut self) -> io::Result<Option<OwnedFd>> {
        let Self::Native(native) = self else { return Ok(None) };
        let Some(socket) = native.socket.as_mut().filter(|_| native.session.abilities.control)
        else {
            return Ok(None);
        };
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        socket.send_with(CONTROL, &[], &[theirs.as_fd()]).await.map(|()| Some(ours))
    }

    /// Gives an instance that has loaded a call ring, if it takes one.
    pub async fn open_ring(&mut self, shard: &ShardLink) -> io::Result<()> {
        let Self::Native(native) = self else { return Ok(()) };
        let Some(socket) = native.socket.as_mut().filter(|_| native.session.abilities.ring) else {
            return Ok(());
        };
        let (ring, theirs) = CallRing::new(shard.polling.clone(), shard.origin)?;
        native.session.ring = Some(ring.into());
        socket.send_with(RING, &[], &theirs.each_ref().map(AsFd::as_fd)).await
    }

    /// Returns the parts for serving calls on lanes, if the instance can do that.
    pub fn lanes(&mut self) -> Option<(&mut Socket, &Session, &mut Lanes)> {
        let Self::Native(native) = self else { return None };
        let socket = native.socket.as_mut().filter(|_| native.session.abilities.lanes)?;
        Some((socket, &native.session, &mut native.lanes))
    }

    fn session(&self) -> Option<&Session> {
        if let Self::Native(native) = self { Some(&native.session) } else { None }
    }

    /// True if the instance is told which bytes are arrays and tables.
    pub fn has_formats(&self) -> bool {
        self.session().is_some_and(|session| session.abilities.formats)
    }

    pub fn ring(&self) -> Option<Arc<CallRing>> {
        self.session()?.ring.clone()
    }

    /// True if the instance may have to be told of freed buffers, which needs the socket.
    pub fn has_buffers_to_forget(&self) -> bool {
        self.session().is_some_and(Session::may_have_freed)
    }

    /// Returns the latest call's time by the instance's own clock, without any wait for the agent.
    pub fn took(&self) -> Option<Duration> {
        self.session()?.took
    }

    /// True unless the instance answered in a slot, which it does only when its output pipe is
    /// empty.
    pub fn may_have_printed(&self) -> bool {
        self.session().is_none_or(|session| !session.was_in_slot)
    }

    /// Waits until an idle instance hangs up or sends something unasked. Cancel-safe.
    pub async fn wait_for_activity(&mut self) {
        if let Self::Native(native) = self
            && let Some(socket) = &mut native.socket
        {
            return socket.wait_for_activity().await;
        }
        std::future::pending().await
    }

    /// Sends the call, unless it is posted in a `slot`, and waits for its outcome. Returns None if
    /// the instance skipped it. An error means that the instance must end.
    pub async fn call(&mut self, call: &Call, slot: Option<Slot>) -> io::Result<Option<Outcome>> {
        match self {
            Self::Native(native) => {
                let socket = native.socket.as_mut().ok_or(io::ErrorKind::NotConnected)?;
                native.session.call(socket, call, slot).await
            }
            Self::Lambda(lambda) => Box::pin(lambda.call(call)).await.map(Some),
        }
    }

    /// Closes the socket. Returns true if the function may have begun its latest call.
    pub fn hang_up(&mut self) -> bool {
        match self {
            Self::Native(native) => {
                native.socket = None;
                native.session.was_delivered() || !native.lanes.is_empty()
            }
            Self::Lambda(lambda) => lambda.delivered,
        }
    }
}
