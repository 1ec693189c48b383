//! The call ring: slots in shared memory, through which small calls and their answers pass with no
//! socket. The instance protocol's page has the layout.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use memmap2::{MmapOptions, MmapRaw};
use rustix::time::{ClockId, clock_gettime};

use crate::channel::{misfit, take, take_u32};
use crate::patience::Patience;

const SLOT_BYTES: usize = 2048;
const SLOTS: usize = 64;

/// Offsets in the header.
const INSTANCE_SLEEPS: usize = 0;
const AGENT_SLEEPS: usize = 64;
const AGENT_CORE: usize = 128;

/// Offsets in a slot.
const ORDER: usize = 1;
const TOOK: usize = 2;
const BEGIN_BY: usize = 6;
const FRAME: usize = 14;
const BODY: usize = FRAME + 5;

const POSTED: u8 = 1;
const TAKEN: u8 = 2;
const ANSWERED: u8 = 3;
const SKIPPED: u8 = 4;

const NOW: u8 = 0;
const PIPELINED: u8 = 1;
const ON_SOCKET: u8 = 3;

pub struct Ring {
    memory: MmapRaw,
    doorbell_in: File,
    doorbell_out: File,
    /// The pipe behind stdout and stderr.
    output: OwnedFd,
    /// Where the running call's slot starts.
    slot: usize,
    began: Instant,
    /// While this is true, pipelined calls are skipped.
    is_paused: bool,
    patience: Patience,
}

impl Ring {
    pub fn new(
        [memory, doorbell_in, doorbell_out]: [OwnedFd; 3],
        output: OwnedFd,
    ) -> io::Result<Self> {
        Ok(Self {
            memory: MmapOptions::new().len((1 + SLOTS) * SLOT_BYTES).map_raw(&memory)?,
            doorbell_in: doorbell_in.into(),
            doorbell_out: doorbell_out.into(),
            output,
            slot: 0,
            began: Instant::now(),
            is_paused: false,
            patience: Patience::new(),
        })
    }

    /// Waits for the next call, and returns its body. Returns None if that comes by the socket.
    pub fn take(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            self.slot = self.slot % (SLOTS * SLOT_BYTES) + SLOT_BYTES;
            if !self.is_posted() {
                self.wait()?;
            }
            // Either the agent sees that the call is taken, or this sees that it is withdrawn.
            self.byte(self.slot).store(TAKEN, SeqCst);
            let order = self.byte(self.slot + ORDER).load(SeqCst);
            self.began = Instant::now();
            let fields = &mut &self.read(BEGIN_BY, BODY - BEGIN_BY)?[..];
            let (begin_by, length) = (f64::from_le_bytes(take(fields)?), take_u32(fields)?);
            let is_due = order == NOW || order == PIPELINED && !self.is_paused;
            let may_begin = is_due && monotonic_seconds() < begin_by;
            self.is_paused = !may_begin && order != ON_SOCKET;
            if !self.is_paused {
                return may_begin.then(|| self.read(BODY, length as usize)).transpose();
            }
            self.settle(SKIPPED)?;
        }
    }

    /// Puts an answer in the call's slot. Returns false if it must go by the socket, as it must if
    /// it is long, or if the agent has output to read first.
    pub fn answer(&mut self, kind: u8, body: &[u8]) -> io::Result<bool> {
        if BODY + body.len() > SLOT_BYTES || rustix::io::ioctl_fionread(&self.output) != Ok(0) {
            self.is_paused = true;
            return Ok(false);
        }
        self.write(TOOK, &self.began.elapsed().as_secs_f32().to_le_bytes());
        self.write(FRAME, &[&(body.len() as u32).to_le_bytes()[..], &[kind], body].concat());
        self.settle(ANSWERED).map(|()| true)
    }

    fn settle(&mut self, state: u8) -> io::Result<()> {
        // Either the agent sees the state, or this sees that the agent sleeps.
        self.byte(self.slot).store(state, SeqCst);
        if self.byte(AGENT_SLEEPS).load(SeqCst) != 0 {
            self.byte(AGENT_SLEEPS).store(0, SeqCst);
            self.doorbell_out.write_all(&[0])?;
        }
        Ok(())
    }

    fn wait(&mut self) -> io::Result<()> {
        let (began, mut patience) = (Instant::now(), self.patience);
        let must_stop = || self.is_posted() || self.byte(INSTANCE_SLEEPS).load(SeqCst) != 0;
        patience.poll(self.byte(AGENT_CORE).load(SeqCst).into(), must_stop);
        while !self.is_posted() {
            self.byte(INSTANCE_SLEEPS).store(1, SeqCst);
            if !self.is_posted() {
                self.doorbell_in.read_exact(&mut [0])?;
            }
            self.byte(INSTANCE_SLEEPS).store(0, SeqCst);
        }
        patience.note_wait(began.elapsed());
        self.patience = patience;
        Ok(())
    }

    fn is_posted(&self) -> bool {
        self.byte(self.slot).load(SeqCst) == POSTED
    }

    fn byte(&self, offset: usize) -> &AtomicU8 {
        assert!(offset < self.memory.len());
        // SAFETY: it is within the mapping, and both processes reach it only as an atomic.
        unsafe { AtomicU8::from_ptr(self.memory.as_mut_ptr().add(offset)) }
    }

    fn read(&self, offset: usize, length: usize) -> io::Result<Vec<u8>> {
        (offset + length <= SLOT_BYTES).then_some(()).ok_or_else(misfit)?;
        // SAFETY: it is within the slot, which the agent does not write again before it is settled.
        let start = unsafe { self.memory.as_ptr().add(self.slot + offset) };
        // SAFETY: as above.
        Ok(unsafe { std::slice::from_raw_parts(start, length) }.to_vec())
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= SLOT_BYTES);
        // SAFETY: it is within the slot, which the agent does not read before it is answered.
        unsafe {
            self.memory.as_mut_ptr().add(self.slot + offset).copy_from(bytes.as_ptr(), bytes.len())
        }
    }
}

fn monotonic_seconds() -> f64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default().as_secs_f64()
}
