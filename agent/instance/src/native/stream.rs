//! An instance's socket as a stream of bytes, on which a descriptor is an error.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};
use tokio::io::{AsyncRead, Interest, ReadBuf};
use tokio::net::UnixStream;

use super::message::broken;

/// The most descriptors that Linux passes at once.
const MAX_DESCRIPTORS: usize = 253;
/// How much of a buffer is zeroed for one read. A read seldom gives more.
const READ_BYTES: usize = 256 << 10;

/// Holds files, and closes them on a thread of its own. Closing a descriptor that an instance made
/// can block for as long as the instance likes, and so can closing a socket in whose queue one
/// waits.
pub struct ClosedInBackground<T: Send + 'static>(Option<T>);

impl<T: Send> ClosedInBackground<T> {
    pub fn new(files: T) -> Self {
        Self(Some(files))
    }
}

impl<T: Send> Deref for ClosedInBackground<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes it")
    }
}

impl<T: Send> DerefMut for ClosedInBackground<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only `drop` takes it")
    }
}

impl<T: Send> Drop for ClosedInBackground<T> {
    fn drop(&mut self) {
        let files = self.0.take();
        _ = std::thread::Builder::new().spawn(move || drop(files));
    }
}

pub(crate) struct Stream(pub ClosedInBackground<UnixStream>);

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.poll_read_ready(context))?;
            let space = buffer.initialize_unfilled_to(buffer.remaining().min(READ_BYTES));
            let mut received = None;
            let tried = self.0.try_io(Interest::READABLE, || {
                let length = *received.insert(receive(&self.0, space)?);
                // A short read has emptied the socket. Saying so saves a read that finds nothing.
                let is_empty = 0 < length && length < space.len();
                if is_empty { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
            });
            match (received, tried) {
                (Some(length), _) => {
                    buffer.advance(length);
                    return Poll::Ready(Ok(()));
                }
                (None, Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {}
                (None, failed) => return Poll::Ready(failed),
            }
        }
    }
}

fn receive(socket: &UnixStream, into: &mut [u8]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let got = recvmsg(socket, &mut [IoSliceMut::new(into)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let mut files: Vec<OwnedFd> = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            files.extend(passed);
        }
    }
    if files.is_empty() && !got.flags.contains(ReturnFlags::CTRUNC) {
        return Ok(got.bytes);
    }
    drop(ClosedInBackground::new(files));
    Err(broken("it passed a descriptor"))
}
