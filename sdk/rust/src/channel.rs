//! The socket to the agent, and the buffers that come over it.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use memmap2::MmapOptions;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use crate::bytes::{Buffer, Mapping, Place};
use crate::ring::Ring;

pub const INIT: u8 = 1;
const MAP: u8 = 2;
const FORGET: u8 = 3;
const CALL: u8 = 4;
const GRANTED: u8 = 5;
const LANE: u8 = 7;
const RING: u8 = 8;
pub const READY: u8 = 16;
const ALLOC: u8 = 17;
pub const RETURN: u8 = 18;
pub const RAISE: u8 = 19;
pub const PRINT: u8 = 20;

const READ_BYTES: usize = 128 << 10;

pub struct Channel {
    socket: UnixStream,
    ring: Option<Ring>,
    chunk: Vec<u8>,
    unread: Vec<u8>,
    pub descriptors: VecDeque<OwnedFd>,
    pub mappings: BTreeMap<u32, Arc<Mapping>>,
    /// The numbers of the buffers that the agent has granted during this call.
    pub granted: Vec<u32>,
    pub inline_bytes: usize,
    /// True if other calls of the instance run on other channels meanwhile.
    pub is_lane: bool,
}

pub fn misfit() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the agent sent what this SDK cannot read")
}

pub fn take<const N: usize>(body: &mut &[u8]) -> io::Result<[u8; N]> {
    body.split_off(..N).and_then(|bytes| bytes.try_into().ok()).ok_or_else(misfit)
}

pub fn take_u32(body: &mut &[u8]) -> io::Result<u32> {
    take(body).map(u32::from_le_bytes)
}

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        let (descriptors, mappings) = Default::default();
        Self {
            socket,
            ring: None,
            chunk: vec![0; READ_BYTES],
            unread: Vec::new(),
            descriptors,
            mappings,
            granted: Vec::new(),
            inline_bytes: 0,
            is_lane: false,
        }
    }

    /// Waits for the agent to open another lane.
    pub fn accept_lane(&mut self) -> io::Result<Self> {
        self.receive(LANE)?;
        let lane = Self::new(self.descriptors.pop_front().ok_or_else(misfit)?.into());
        Ok(Self { inline_bytes: self.inline_bytes, is_lane: true, ..lane })
    }

    /// Waits for the agent to send the call ring. `output` is the pipe behind stdout.
    pub fn accept_ring(&mut self, output: OwnedFd) -> io::Result<()> {
        self.receive(RING)?;
        let files = Vec::from_iter(self.descriptors.drain(..)).try_into().map_err(|_| misfit())?;
        self.ring = Some(Ring::new(files, output)?);
        Ok(())
    }

    /// Waits for the next call, and returns its body.
    pub fn receive_call(&mut self) -> io::Result<Vec<u8>> {
        match self.ring.as_mut().map(Ring::take).transpose()?.flatten() {
            Some(body) => Ok(body),
            None => self.receive(CALL),
        }
    }

    /// Sends a call's `Return` or `Raise`.
    pub fn answer(&mut self, kind: u8, body: &[u8]) -> io::Result<()> {
        let is_in_slot = self.ring.as_mut().map_or(Ok(false), |ring| ring.answer(kind, body))?;
        if is_in_slot { Ok(()) } else { self.send(kind, body) }
    }

    pub fn send(&mut self, kind: u8, body: &[u8]) -> io::Result<()> {
        let length = u32::try_from(body.len()).map_err(io::Error::other)?;
        self.socket.write_all(&[&length.to_le_bytes()[..], &[kind], body].concat())
    }

    /// Returns the body of the next frame, which must be of the wanted kind. Frames about mappings
    /// are handled on the way.
    pub fn receive(&mut self, wanted: u8) -> io::Result<Vec<u8>> {
        loop {
            let header = self.read(5)?;
            let frame = self.read(take_u32(&mut &header[..])? as usize)?;
            let body = &mut &frame[..];
            match header[4] {
                kind if kind == wanted => return Ok(frame),
                MAP => {
                    self.map(take_u32(body)?, u64::from_le_bytes(take(body)?), take(body)? == [1])?
                }
                FORGET => body
                    .as_chunks()
                    .0
                    .iter()
                    .for_each(|number| drop(self.mappings.remove(&u32::from_le_bytes(*number)))),
                _ => return Err(misfit()),
            }
        }
    }

    /// Allocates a shared buffer, or ordinary memory if it is small or the agent has no room.
    pub fn allocate(&mut self, length: usize) -> io::Result<Buffer> {
        if length > self.inline_bytes {
            self.send(ALLOC, &(length as u64).to_le_bytes())?;
            if let number @ 1.. = take_u32(&mut &self.receive(GRANTED)?[..])? {
                self.granted.push(number);
                return self.place(number, length).map(Buffer);
            }
        }
        Ok(Buffer(Place::Heap(vec![0; length].into())))
    }

    pub fn place(&self, number: u32, length: usize) -> io::Result<Place> {
        let mapping = self.mappings.get(&number).filter(|mapping| length <= mapping.memory.len());
        Ok(Place::Shared(mapping.ok_or_else(misfit)?.clone(), length))
    }

    /// Encodes the list of the buffers that something besides this channel refers to.
    pub fn held(&self) -> Vec<u8> {
        let held: Vec<u32> = self
            .mappings
            .iter()
            .filter(|(_, mapping)| Arc::strong_count(mapping) > 1)
            .map(|held| *held.0)
            .collect();
        [held.len() as u32].iter().chain(&held).flat_map(|number| number.to_le_bytes()).collect()
    }

    fn map(&mut self, number: u32, capacity: u64, is_writable: bool) -> io::Result<()> {
        let (file, mut options) =
            (self.descriptors.pop_front().ok_or_else(misfit)?, MmapOptions::new());
        options.len(capacity as usize);
        let memory =
            if is_writable { options.map_raw(&file) } else { options.map_raw_read_only(&file) }?;
        self.mappings.insert(number, Arc::new(Mapping { number, memory }));
        Ok(())
    }

    fn read(&mut self, length: usize) -> io::Result<Vec<u8>> {
        while self.unread.len() < length {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(253))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let receive = || {
                recvmsg(
                    &self.socket,
                    &mut [IoSliceMut::new(&mut self.chunk)],
                    &mut control,
                    RecvFlags::CMSG_CLOEXEC,
                )
            };
            match rustix::io::retry_on_intr(receive)?.bytes {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => self.unread.extend_from_slice(&self.chunk[..count]),
            }
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(files) = message {
                    self.descriptors.extend(files);
                }
            }
        }
        let rest = self.unread.split_off(length);
        Ok(std::mem::replace(&mut self.unread, rest))
    }
}
