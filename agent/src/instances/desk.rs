//! Slots in shared memory, through which small calls and their answers pass with no system call.
//! `docs/instance-protocol.md` has the layout. The instance may write anything there, at any time.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::time::{Duration, Instant};

use levada_engine::Call;
use levada_workflow::Function;
use memmap2::{MmapOptions, MmapRaw};
use tokio::net::unix::pipe;

use super::wire::Socket;
use super::wire::message::{self, HEADER_BYTES, Message};
use crate::scheduler::Polling;

/// The most calls that an instance holds, the running one among them.
pub(super) const DEPTH: usize = 32;
/// Those that were withdrawn are still in the way until the instance has passed them.
const SLOTS: usize = 2 * DEPTH;
const SLOT_BYTES: usize = 2048;
pub(super) const FRAME_BYTES: usize = SLOT_BYTES - FRAME;

/// In the header, a cache line apart.
const INSTANCE_SLEEPS: usize = 0;
const AGENT_SLEEPS: usize = 64;
const AGENT_CORE: usize = 128;

/// In a slot.
const STATE: usize = 0;
const ORDER: usize = 1;
const TOOK: usize = 2;
const BEGIN_BY: usize = 6;
const FRAME: usize = 14;

/// The instance is not believed beyond this.
const LONGEST_TOOK: Duration = Duration::from_secs(3600);

const POSTED: u8 = 1;
const ANSWERED: u8 = 3;
const SKIPPED: u8 = 4;

#[derive(Clone, Copy)]
pub(super) enum Order {
    /// The instance has no other call.
    Now = 0,
    Ahead = 1,
    Withdrawn = 2,
    /// As `Now`, but the call comes by the socket.
    OnSocket = 3,
}

/// Python has no fences of its own, so it relies on the order in which x86 shows stores.
pub(super) fn suits(function: &Function) -> bool {
    cfg!(target_arch = "x86_64") && function.handler.is_some()
}

/// A use of a slot.
#[derive(Clone, Copy)]
pub(super) struct Turn(usize);

pub(super) enum Heard {
    /// With how long the call took, which the agent cannot tell while it is behind.
    Answer(Message, Option<Duration>),
    /// The instance has not begun this call, and will begin none that was posted behind it.
    Skipped,
    OnSocket,
}

pub(super) struct Desk {
    map: MmapRaw,
    next: AtomicUsize,
    /// Whether the latest answer came in its slot.
    was_quiet: AtomicBool,
    bell_out: pipe::Sender,
    bell_in: pipe::Receiver,
    polling: Polling,
    /// The system's monotonic clock, which the instance reads, at the scheduler's time zero.
    origin: Duration,
}

impl Desk {
    /// With what the instance needs: the memory, the bell that it hears, and the one that it rings.
    pub fn new(polling: Polling, origin: Instant) -> io::Result<(Self, [OwnedFd; 3])> {
        let file = crate::store::sealed_memory((1 + SLOTS) * SLOT_BYTES)?;
        let ((hears, bell_out), (bell_in, rings)) = (io::pipe()?, io::pipe()?);
        let desk = Self {
            // Or every other one of the first calls would wait for a page.
            map: MmapOptions::new().populate().map_raw(&file)?,
            next: 0.into(),
            was_quiet: true.into(),
            bell_out: pipe::Sender::from_owned_fd(bell_out.into())?,
            bell_in: pipe::Receiver::from_owned_fd(bell_in.into())?,
            polling,
            origin: monotonic().saturating_sub(origin.elapsed()),
        };
        Ok((desk, [file.into(), hears.into(), rings.into()]))
    }

    /// A call that prints, or answers at length, makes the instance skip those behind it.
    pub fn has_room_behind(&self, Turn(running): Turn) -> bool {
        self.was_quiet.load(Relaxed) && self.next.load(Relaxed) < running + DEPTH
    }

    /// The instance skips a call that it finds after the call's lease, as it stands now, has run out.
    pub fn post(&self, order: Order, call: &Call, frame: &[u8]) -> Turn {
        assert!(frame.len() <= FRAME_BYTES);
        let turn = Turn(self.next.load(Relaxed));
        self.next.store(turn.0 + 1, Relaxed);
        // SAFETY: the frame fits its slot, in a mapping whose size is sealed, and no reference to
        // those bytes exists in this process.
        unsafe { self.frame(turn).copy_from_nonoverlapping(frame.as_ptr(), frame.len()) };
        let until = call.lease.as_ref().map(|lease| (self.origin + lease.until()).as_secs_f64());
        for (at, byte) in until.unwrap_or(f64::INFINITY).to_le_bytes().into_iter().enumerate() {
            self.byte(turn.start() + BEGIN_BY + at).store(byte, Relaxed);
        }
        self.byte(turn.start() + ORDER).store(order as u8, Release);
        // Either this sees that the instance sleeps, or that sees the call before it does.
        self.byte(turn.start() + STATE).store(POSTED, SeqCst);
        if self.byte(INSTANCE_SLEEPS).load(SeqCst) != 0 {
            self.byte(INSTANCE_SLEEPS).store(0, Relaxed);
            // A full pipe has rung already, and a closed one shows on the socket.
            _ = rustix::io::write(&self.bell_out, &[0]);
        }
        turn
    }

    /// True if the instance will never begin it. It marks a slot before it reads the order.
    pub fn withdraw(&self, turn: Turn) -> bool {
        self.byte(turn.start() + ORDER).store(Order::Withdrawn as u8, SeqCst);
        !self.was_taken(turn)
    }

    pub fn was_taken(&self, turn: Turn) -> bool {
        !matches!(self.state(turn), POSTED | SKIPPED)
    }

    pub fn is_answered(&self, turn: Turn) -> bool {
        self.state(turn) == ANSWERED
    }

    /// Waits for the instance's next word on this call.
    pub async fn listen(&self, turn: Turn, socket: &mut Socket) -> io::Result<Heard> {
        if !self.is_settled(turn) {
            tokio::select! {
                biased;
                () = self.settled(turn) => {}
                () = socket.disturbed() => {}
            }
        }
        // What is on the socket may be of a later call, so the slot comes first.
        let state = self.state(turn);
        self.was_quiet.store(state == ANSWERED, Relaxed);
        Ok(match state {
            ANSWERED => Heard::Answer(self.answer(turn)?, self.took(turn)),
            SKIPPED => Heard::Skipped,
            _ => Heard::OnSocket,
        })
    }

    async fn settled(&self, turn: Turn) {
        let began = Instant::now();
        self.tell(AGENT_SLEEPS, 0);
        self.tell(AGENT_CORE, rustix::thread::sched_getcpu() as u8);
        while self.polling.may_go_on(began) {
            tokio::task::yield_now().await;
            if self.is_settled(turn) {
                return;
            }
        }
        loop {
            self.byte(AGENT_SLEEPS).store(1, SeqCst);
            if self.is_settled(turn) {
                return;
            }
            if !self.hear_bell().await {
                return std::future::pending().await;
            }
        }
    }

    /// A store would take the line from the instance's cache, even if it changed nothing.
    fn tell(&self, offset: usize, value: u8) {
        if self.byte(offset).load(Relaxed) != value {
            self.byte(offset).store(value, Relaxed);
        }
    }

    /// False once it is closed.
    async fn hear_bell(&self) -> bool {
        let mut rings = [0; 64];
        let drain = || match rustix::io::read(&self.bell_in, &mut rings)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            64 => Ok(()),
            // It is empty now. Saying so saves a read that finds nothing.
            _ => Err(io::ErrorKind::WouldBlock.into()),
        };
        tokio::task::coop::consume_budget().await;
        self.bell_in.readable().await.is_ok()
            && !self.bell_in.try_io(drain).is_err_and(|e| e.kind() != io::ErrorKind::WouldBlock)
    }

    fn answer(&self, turn: Turn) -> io::Result<Message> {
        let mut header = [0; HEADER_BYTES];
        self.copy_out(turn, 0, &mut header);
        let (kind, length) = message::header(header, FRAME_BYTES - HEADER_BYTES)?;
        if HEADER_BYTES + length > FRAME_BYTES {
            return Err(message::broken("its answer is longer than a slot"));
        }
        let mut body = vec![0; length];
        self.copy_out(turn, HEADER_BYTES, &mut body);
        message::decode(kind, body.into())
    }

    fn took(&self, turn: Turn) -> Option<Duration> {
        let bytes = std::array::from_fn(|at| self.byte(turn.start() + TOOK + at).load(Relaxed));
        let took = Duration::try_from_secs_f32(f32::from_le_bytes(bytes));
        took.ok().filter(|took| *took <= LONGEST_TOOK)
    }

    fn copy_out(&self, turn: Turn, offset: usize, into: &mut [u8]) {
        assert!(offset + into.len() <= FRAME_BYTES);
        // SAFETY: as in `post`. If the instance writes meanwhile, the copy has other bytes, and
        // only the copy is looked at.
        unsafe {
            self.frame(turn).add(offset).copy_to_nonoverlapping(into.as_mut_ptr(), into.len())
        }
    }

    fn is_settled(&self, turn: Turn) -> bool {
        matches!(self.state(turn), ANSWERED | SKIPPED)
    }

    fn state(&self, turn: Turn) -> u8 {
        self.byte(turn.start() + STATE).load(SeqCst)
    }

    fn frame(&self, turn: Turn) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(turn.start() + FRAME)
    }

    fn byte(&self, offset: usize) -> &AtomicU8 {
        assert!(offset < self.map.len());
        // SAFETY: it is within the mapping, which lives as long as `self`, and this process reaches
        // it only as an atomic.
        unsafe { AtomicU8::from_ptr(self.map.as_mut_ptr().add(offset)) }
    }
}

fn monotonic() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}

impl Turn {
    fn start(self) -> usize {
        (1 + self.0 % SLOTS) * SLOT_BYTES
    }
}
