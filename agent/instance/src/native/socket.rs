//! Frames on an instance's socket.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use bytes::BufMut;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;

use crate::native::message::{self, HEADER_BYTES, Message};
use crate::native::stream::{ClosedInBackground, Stream};

pub const VERSION: u32 = 1;

pub const INIT: u8 = 1;
pub const MAP: u8 = 2;
pub const FORGET: u8 = 3;
pub const CALL: u8 = 4;
pub const GRANTED: u8 = 5;
pub const CONTROL: u8 = 6;
pub const LANE: u8 = 7;
pub const RING: u8 = 8;

pub const MAX_FRAME_BYTES: usize = 2 << 30;

const BUFFER_BYTES: usize = 16 << 10;
/// An instance may have thousands of lanes.
const LANE_BUFFER_BYTES: usize = 1 << 10;

pub(crate) struct Socket {
    reader: BufReader<Stream>,
    max_return_bytes: usize,
    /// The error that `wait_for_activity` met, kept for `receive`. The bytes that came with it are gone.
    fault: Option<io::Error>,
}

impl Socket {
    pub fn new(stream: UnixStream, max_return_bytes: usize) -> Self {
        Self::buffered(stream, max_return_bytes, BUFFER_BYTES)
    }

    fn buffered(stream: UnixStream, max_return_bytes: usize, buffer_bytes: usize) -> Self {
        Self {
            reader: BufReader::with_capacity(buffer_bytes, Stream(ClosedInBackground::new(stream))),
            max_return_bytes: max_return_bytes.min(MAX_FRAME_BYTES),
            fault: None,
        }
    }

    /// Sends the instance one end of a new socket, for a lane. Returns the other.
    pub async fn open_lane(&mut self) -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        self.send_with(LANE, &[], &[theirs.as_fd()]).await?;
        ours.set_nonblocking(true)?;
        Ok(Self::buffered(UnixStream::from_std(ours)?, self.max_return_bytes, LANE_BUFFER_BYTES))
    }

    /// Waits until the instance closes its socket or sends something. Cancel-safe.
    pub async fn wait_for_activity(&mut self) {
        if self.fault.is_none() {
            self.fault = self.reader.fill_buf().await.err();
        }
    }

    pub async fn receive(&mut self) -> io::Result<Message> {
        self.fault.take().map_or(Ok(()), Err)?;
        let mut header = [0; HEADER_BYTES];
        self.reader.read_exact(&mut header).await?;
        let (kind, length) = message::header(header, self.max_return_bytes)?;
        // Grows as bytes come, so that a length alone cannot take memory.
        let mut body = Vec::with_capacity(length.min(1 << 20));
        while let left @ 1.. = length - body.len() {
            if self.reader.read_buf(&mut (&mut body).limit(left)).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        message::decode(kind, body.into())
    }

    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.reader.get_mut().0.write_all(bytes).await
    }

    pub async fn send(&mut self, kind: u8, body: &[u8]) -> io::Result<()> {
        self.write(&frame(kind, body)).await
    }

    pub async fn send_with(
        &mut self,
        kind: u8,
        body: &[u8],
        files: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let (frame, stream) = (frame(kind, body), &self.reader.get_ref().0);
        let send = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(5))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(files));
            let data = [IoSlice::new(&frame)];
            Ok(rustix::net::sendmsg(stream.as_fd(), &data, &mut control, SendFlags::NOSIGNAL)?)
        };
        let sent = stream.async_io(Interest::WRITABLE, send).await?;
        self.write(&frame[sent..]).await
    }
}

pub(crate) fn put_header(out: &mut Vec<u8>, kind: u8, length: usize) {
    out.put_u32_le(length as u32);
    out.put_u8(kind);
}

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    let mut frame = Vec::with_capacity(HEADER_BYTES + body.len());
    put_header(&mut frame, kind, body.len());
    frame.extend_from_slice(body);
    frame
}

#[cfg(test)]
mod tests;
