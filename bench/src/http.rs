//! The least HTTP/1.1 that will do: the client shares its cores with what it measures.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// How long a response may take, with a cold start on a busy host.
pub const PATIENCE: Duration = Duration::from_secs(60);
const RESPONSE_LIMIT_BYTES: usize = 256 << 10;

pub struct Response<'a> {
    pub status: u16,
    pub body: &'a [u8],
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
        Ok(Self { stream, buffer: vec![0; RESPONSE_LIMIT_BYTES], filled: 0 })
    }

    pub fn send(&mut self, request: &[u8]) -> Result<()> {
        self.filled = 0;
        self.stream.write_all(request).context("could not send a request")
    }

    /// The body of a 200.
    pub fn exchange(&mut self, request: &[u8]) -> Result<Vec<u8>> {
        self.send(request)?;
        loop {
            if let Some(Response { status, body }) = self.receive()? {
                ensure!(status == 200, "status {status}: {}", String::from_utf8_lossy(body));
                return Ok(body.to_vec());
            }
        }
    }

    /// Reads once, and gives the response if that completed it.
    pub fn receive(&mut self) -> Result<Option<Response<'_>>> {
        ensure!(self.filled < self.buffer.len(), "the response is too large");
        let count =
            self.stream.read(&mut self.buffer[self.filled..]).context("no response came")?;
        ensure!(count > 0, "the server closed the connection");
        self.filled += count;
        parse(&self.buffer[..self.filled])
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

pub fn get(address: SocketAddr, path: &str, token: &str) -> Vec<u8> {
    let token =
        if token.is_empty() { "".into() } else { format!("Authorization: Bearer {token}\r\n") };
    format!("GET {path} HTTP/1.1\r\nHost: {address}\r\n{token}\r\n").into_bytes()
}

pub fn post(address: SocketAddr, path: &str, token: &str, json: &str) -> Vec<u8> {
    format!(
        "POST {path} HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\n\
         Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{json}",
        json.len()
    )
    .into_bytes()
}

fn parse(received: &[u8]) -> Result<Option<Response<'_>>> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head_bytes) = head.parse(received)? else {
        return Ok(None);
    };
    let status = head.code.context("the response has no status")?;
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
