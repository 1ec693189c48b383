//! The call ring: slots in shared memory, through which small calls and their answers pass with no
//! system call. `docs/instance-protocol.md` has the layout. The instance may write anything there,
//! at any time.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::time::{Duration, Instant};

use levada_dispatch::PIPELINE_DEPTH;
use levada_engine::Call;
use levada_workflow::Function;
use memmap2::{MmapOptions, MmapRaw};
use tokio::net::unix::pipe;

use crate::native::message::{self, HEADER_BYTES, Message};
use crate::native::socket::Socket;
use crate::polling::{Poller, Polling};

/// The number of slots. Withdrawn calls still take theirs until the instance has passed them.
const SLOTS: usize = 2 * PIPELINE_DEPTH;
const SLOT_BYTES: usize = 2048;
pub(crate) const FRAME_BYTES: usize = SLOT_BYTES - FRAME;

/// Offsets in the header, a cache line apart.
const INSTANCE_SLEEPS: usize = 0;
const AGENT_SLEEPS: usize = 64;
const AGENT_CORE: usize = 128;

/// Offsets in a slot.
const STATE: usize = 0;
const ORDER: usize = 1;
const TOOK: usize = 2;
const BEGIN_BY: usize = 6;
const FRAME: usize = 14;

/// The longest call time that is believed when an instance reports it.
const LONGEST_TOOK: Duration = Duration::from_secs(3600);

/// A call that is not taken in this time is waiting for a core.
const STALLED: Duration = Duration::from_micros(50);

const POSTED: u8 = 1;
const ANSWERED: u8 = 3;
const SKIPPED: u8 = 4;

/// What the instance should do with the call in a slot.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    /// The instance has no other call.
    Now = 0,
    Pipelined = 1,
    Withdrawn = 2,
    /// As `Now`, but the call comes by the socket.
    OnSocket = 3,
}

/// Returns true if the function's instances may have a call ring. Only x86-64 has been tested, and
/// pure Python, which has no fences of its own, relies on the order in which that shows stores.
pub(crate) fn is_offered(function: &Function) -> bool {
    cfg!(target_arch = "x86_64") && function.calls_per_instance == 1
}

/// One use of a slot. The number counts up, and its remainder is the position in the ring.
#[derive(Clone, Copy)]
pub(crate) struct Slot(usize);

/// What came of waiting for a call's slot.
pub(crate) enum Heard {
    /// The answer, and how long the call took, which the agent cannot tell while it is behind.
    Answer(Message, Option<Duration>),
    /// The instance has not begun this call, and will begin none that was posted behind it.
    Skipped,
    OnSocket,
}

pub(crate) struct CallRing {
    map: MmapRaw,
    next: AtomicUsize,
    /// Whether the latest answer came in its slot.
    was_quiet: AtomicBool,
    doorbell_out: pipe::Sender,
    doorbell_in: pipe::Receiver,
    polling: Polling,
    /// The system's monotonic clock, which the instance reads, at the shard's time zero.
    origin: Duration,
}

impl CallRing {
    /// Makes a ring, and the files for the instance: the memory, its doorbell, and the agent's.
    pub fn new(polling: Polling, origin: Instant) -> io::Result<(Self, [OwnedFd; 3])> {
        let file = levada_store::sealed_memory((1 + SLOTS) * SLOT_BYTES)?;
        let ((hears, doorbell_out), (doorbell_in, rings)) = (io::pipe()?, io::pipe()?);
        let ring = Self {
            // Without `populate`, every other one of the first calls would wait for a page.
            map: MmapOptions::new().populate().map_raw(&file)?,
            next: 0.into(),
            was_quiet: true.into(),
            doorbell_out: pipe::Sender::from_owned_fd(doorbell_out.into())?,
            doorbell_in: pipe::Receiver::from_owned_fd(doorbell_in.into())?,
            polling,
            origin: monotonic().saturating_sub(origin.elapsed()),
        };
        Ok((ring, [file.into(), hears.into(), rings.into()]))
    }

    /// True if a call may be pipelined. That is never so after a call that printed or gave a long
    /// answer, as such a call makes the instance skip those behind it.
    pub fn has_room_behind(&self, Slot(running): Slot) -> bool {
        self.was_quiet.load(Relaxed) && self.next.load(Relaxed) < running + PIPELINE_DEPTH
    }

    /// Posts a call, with the current end of its lease. The instance skips it if it finds it later.
    pub fn post(&self, order: Order, call: &Call, frame: &[u8]) -> Slot {
        assert!(frame.len() <= FRAME_BYTES);
        let slot = Slot(self.next.load(Relaxed));
        self.next.store(slot.0 + 1, Relaxed);
        // SAFETY: the frame fits its slot, in a mapping whose size is sealed, and no reference to
        // those bytes exists in this process.
        unsafe { self.frame(slot).copy_from_nonoverlapping(frame.as_ptr(), frame.len()) };
        let until = call.lease.as_ref().map(|lease| (self.origin + lease.until()).as_secs_f64());
        for (at, byte) in until.unwrap_or(f64::INFINITY).to_le_bytes().into_iter().enumerate() {
            self.byte(slot.start() + BEGIN_BY + at).store(byte, Relaxed);
        }
        self.byte(slot.start() + ORDER).store(order as u8, Release);
        // Either the agent sees that the instance sleeps, or the instance sees the call before it
        // sleeps.
        self.byte(slot.start() + STATE).store(POSTED, SeqCst);
        if self.byte(INSTANCE_SLEEPS).load(SeqCst) != 0 {
            self.byte(INSTANCE_SLEEPS).store(0, Relaxed);
            // Errors are ignored: a full pipe has rung already, and a closed one shows on the
            // socket.
            _ = rustix::io::write(&self.doorbell_out, &[0]);
        }
        slot
    }

    /// Takes a call back. Returns true if the instance will never begin it. This is sound because
    /// the instance marks a slot as taken before it reads the order.
    pub fn withdraw(&self, slot: Slot) -> bool {
        self.byte(slot.start() + ORDER).store(Order::Withdrawn as u8, SeqCst);
        !self.was_taken(slot)
    }

    pub fn was_taken(&self, slot: Slot) -> bool {
        !matches!(self.state(slot), POSTED | SKIPPED)
    }

    pub fn is_answered(&self, slot: Slot) -> bool {
        self.state(slot) == ANSWERED
    }

    /// Waits until the instance answers or skips this call, or writes to its socket.
    pub async fn listen(self: &Arc<Self>, slot: Slot, socket: &mut Socket) -> io::Result<Heard> {
        if !self.is_settled(slot) {
            tokio::select! {
                biased;
                () = self.settled(slot) => {}
                () = socket.wait_for_activity() => {}
            }
        }
        // What is on the socket may be of a later call, so the slot comes first.
        let state = self.state(slot);
        self.was_quiet.store(state == ANSWERED, Relaxed);
        if self.is_idle() {
            self.polling.note_idle(self);
        }
        Ok(match state {
            ANSWERED => Heard::Answer(self.answer(slot)?, self.took(slot)),
            SKIPPED => Heard::Skipped,
            _ => Heard::OnSocket,
        })
    }

    async fn settled(&self, slot: Slot) {
        let began = Instant::now();
        self.tell(AGENT_SLEEPS, 0);
        self.tell(AGENT_CORE, rustix::thread::sched_getcpu() as u8);
        while self.polling.may_go_on(began) {
            match self.polling.may_keep_thread(began) {
                true => std::hint::spin_loop(),
                false => tokio::task::yield_now().await,
            }
            match self.state(slot) {
                ANSWERED | SKIPPED => return,
                POSTED if began.elapsed() > STALLED => self.polling.clear_cores(),
                _ => {}
            }
        }
        loop {
            self.byte(AGENT_SLEEPS).store(1, SeqCst);
            if self.is_settled(slot) {
                return;
            }
            if !self.hear_doorbell().await {
                return std::future::pending().await;
            }
        }
    }

    /// Writes a byte only if it differs, as any store takes the cache line from the instance's
    /// core.
    fn tell(&self, offset: usize, value: u8) {
        if self.byte(offset).load(Relaxed) != value {
            self.byte(offset).store(value, Relaxed);
        }
    }

    /// Waits for the doorbell. Returns false once its pipe is closed.
    async fn hear_doorbell(&self) -> bool {
        let mut rings = [0; 64];
        let drain = || match rustix::io::read(&self.doorbell_in, &mut rings)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            64 => Ok(()),
            // The pipe is empty now. Saying so saves a read that finds nothing.
            _ => Err(io::ErrorKind::WouldBlock.into()),
        };
        tokio::task::coop::consume_budget().await;
        self.doorbell_in.readable().await.is_ok()
            && !self.doorbell_in.try_io(drain).is_err_and(|e| e.kind() != io::ErrorKind::WouldBlock)
    }

    fn answer(&self, slot: Slot) -> io::Result<Message> {
        let mut header = [0; HEADER_BYTES];
        self.copy_out(slot, 0, &mut header);
        let (kind, length) = message::header(header, FRAME_BYTES - HEADER_BYTES)?;
        if HEADER_BYTES + length > FRAME_BYTES {
            return Err(message::broken("its answer is longer than a slot"));
        }
        let mut body = vec![0; length];
        self.copy_out(slot, HEADER_BYTES, &mut body);
        message::decode(kind, body.into())
    }

    fn took(&self, slot: Slot) -> Option<Duration> {
        let bytes = std::array::from_fn(|at| self.byte(slot.start() + TOOK + at).load(Relaxed));
        let took = Duration::try_from_secs_f32(f32::from_le_bytes(bytes));
        took.ok().filter(|took| *took <= LONGEST_TOOK)
    }

    fn copy_out(&self, slot: Slot, offset: usize, into: &mut [u8]) {
        assert!(offset + into.len() <= FRAME_BYTES);
        // SAFETY: as in `post`. If the instance writes meanwhile, the copy has other bytes, and
        // only the copy is looked at.
        unsafe {
            self.frame(slot).add(offset).copy_to_nonoverlapping(into.as_mut_ptr(), into.len())
        }
    }

    fn is_idle(&self) -> bool {
        self.next.load(Relaxed).checked_sub(1).is_none_or(|last| self.is_settled(Slot(last)))
    }

    fn is_settled(&self, slot: Slot) -> bool {
        matches!(self.state(slot), ANSWERED | SKIPPED)
    }

    fn state(&self, slot: Slot) -> u8 {
        self.byte(slot.start() + STATE).load(SeqCst)
    }

    fn frame(&self, slot: Slot) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(slot.start() + FRAME)
    }

    fn byte(&self, offset: usize) -> &AtomicU8 {
        assert!(offset < self.map.len());
        // SAFETY: it is within the mapping, which lives as long as `self`, and this process reaches
        // it only as an atomic.
        unsafe { AtomicU8::from_ptr(self.map.as_mut_ptr().add(offset)) }
    }
}

impl Poller for CallRing {
    fn ask_to_sleep(&self) {
        if self.is_idle() {
            self.tell(INSTANCE_SLEEPS, 1);
        }
    }
}

fn monotonic() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}

impl Slot {
    fn start(self) -> usize {
        (1 + self.0 % SLOTS) * SLOT_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::polling::Wait;

    #[tokio::test]
    async fn idle_instances_are_asked_to_sleep_only_when_a_call_is_not_taken() {
        const TAKEN: u8 = 2;
        let polling = Polling::default();
        polling.set(Wait::Polling);
        let [idle, busy, waited_for] = [ANSWERED, TAKEN, TAKEN].map(|state| {
            let (ring, files) = CallRing::new(polling.clone(), Instant::now()).unwrap();
            ring.next.store(1, Relaxed);
            ring.byte(Slot(0).start()).store(state, SeqCst);
            (Arc::new(ring), files)
        });
        let is_asked = |ring: &CallRing| ring.byte(INSTANCE_SLEEPS).load(SeqCst) != 0;
        let listen =
            || tokio::time::timeout(Duration::from_millis(1), waited_for.0.settled(Slot(0)));
        polling.note_idle(&idle.0);
        polling.note_idle(&busy.0);
        listen().await.unwrap_err();
        assert!(!is_asked(&idle.0));

        waited_for.0.byte(Slot(0).start()).store(POSTED, SeqCst);
        // A thread that loses its core for a while misses the time in which it polls.
        for _ in (0..1000).take_while(|_| !is_asked(&idle.0)) {
            listen().await.unwrap_err();
        }
        assert!(is_asked(&idle.0) && !is_asked(&busy.0));
    }
}
