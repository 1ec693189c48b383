//! The least HTTP/1.1 that will do: the client shares its cores with what it measures.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

/// How long a response may take, with a cold start on a busy host.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct Response<'a> {
    pub status: u16,
    pub body: &'a [u8],
}

impl<'a> Response<'a> {
    pub fn success(self) -> Result<&'a [u8]> {
        let Self { status, body } = self;
        ensure!(status / 100 == 2, "status {status}: {}", String::from_utf8_lossy(body));
        Ok(body)
    }
}

/// A kept-alive connection with at most one request under way.
pub struct Connection {
    stream: TcpStream,
    buffer: Vec<u8>,
    filled: usize,
}

impl Connection {
    pub fn open(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect_timeout(&address, PATIENCE)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self { stream, buffer: vec![0; 4096], filled: 0 })
    }

    pub fn send(&mut self, request: &[u8]) -> Result<()> {
        self.filled = 0;
        self.stream.write_all(request).context("could not send a request")
    }

    /// The body of a success.
    pub fn exchange(&mut self, request: &[u8]) -> Result<Vec<u8>> {
        self.send(request)?;
        loop {
            if let Some(response) = self.receive()? {
                return Ok(response.success()?.to_vec());
            }
        }
    }

    /// Reads once, and gives the response if that completed it.
    pub fn receive(&mut self) -> Result<Option<Response<'_>>> {
        self.buffer.resize(self.buffer.len().max(2 * self.filled), 0);
        let count =
            self.stream.read(&mut self.buffer[self.filled..]).context("no response came")?;
        ensure!(count > 0, "the server closed the connection");
        self.filled += count;
        parse(&self.buffer[..self.filled])
    }
}

/// Says which of some connections have something to read, by their indexes.
pub struct Poller {
    epoll: OwnedFd,
    events: Vec<Event>,
}

impl Poller {
    pub fn of<'a>(connections: impl ExactSizeIterator<Item = &'a Connection>) -> Result<Self> {
        let events = Vec::with_capacity(connections.len());
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        for (connection, index) in connections.zip(0..) {
            epoll::add(&epoll, &connection.stream, EventData::new_u64(index), EventFlags::IN)?;
        }
        Ok(Self { epoll, events })
    }

    pub fn wait(&mut self) -> Result<impl Iterator<Item = usize>> {
        let (Self { epoll, events }, patience) = (self, PATIENCE.try_into()?);
        retry_on_intr(|| epoll::wait(&*epoll, spare_capacity(events), Some(&patience)))?;
        ensure!(!events.is_empty(), "no response in {PATIENCE:?}");
        Ok(events.drain(..).map(|event| { event.data }.u64() as usize))
    }

    /// epoll's own timeout is in whole milliseconds.
    pub fn is_readable_by(&self, deadline: Instant) -> Result<bool> {
        let left = deadline.saturating_duration_since(Instant::now()).try_into()?;
        Ok(retry_on_intr(|| poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&left)))? > 0)
    }
}

fn parse(received: &[u8]) -> Result<Option<Response<'_>>> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head_bytes) = head.parse(received)? else {
        return Ok(None);
    };
    let status = head.code.context("the response has no status")?;
    if status == 204 {
        return Ok(Some(Response { status, body: &[] }));
    }
    let length = head.headers.iter().find(|line| line.name.eq_ignore_ascii_case("content-length"));
    let length = length.with_context(|| format!("a {status} response has no Content-Length"))?;
    let body_bytes: usize = str::from_utf8(length.value)?.parse()?;
    Ok(received[head_bytes..].get(..body_bytes).map(|body| Response { status, body }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_response_is_complete_only_with_its_last_byte() {
        let whole = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n42";
        for cut in 0..whole.len() {
            assert!(parse(&whole[..cut]).unwrap().is_none(), "{cut}");
        }
        let response = parse(whole).unwrap().unwrap();
        assert_eq!((response.status, response.body), (200, &b"42"[..]));
    }
}
