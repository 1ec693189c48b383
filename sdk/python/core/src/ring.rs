//! The instance's side of a call ring's slots, as in `docs/instance-protocol.md`.

use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use crate::ffi;
use crate::object::{Done, Memory, Object, Stop};

const SLOT_BYTES: usize = 2048;

/// Offsets in the header.
const INSTANCE_SLEEPS: usize = 0;
const AGENT_SLEEPS: usize = 64;

/// Offsets in a slot.
const ORDER: usize = 1;
const TOOK: usize = 2;
const BEGIN_BY: usize = 6;
const FRAME: usize = 14;
const FRAME_HEADER_BYTES: usize = 5;

const POSTED: u8 = 1;
const TAKEN: u8 = 2;
const ANSWERED: u8 = 3;

const NOW: u8 = 0;
const PIPELINED: u8 = 1;

/// One slot of a ring.
pub struct Slot<'a> {
    memory: Memory<'a>,
    start: usize,
}

impl<'a> Slot<'a> {
    pub fn new(ring: &'a Object, start: &Object) -> Done<Self> {
        let (memory, start) = (ring.memory(ffi::BUFFER_WRITABLE)?, start.as_size()?);
        let fits = start.checked_add(SLOT_BYTES).is_some_and(|end| end <= memory.length());
        if fits { Ok(Self { memory, start }) } else { Err(Stop) }
    }

    /// Returns a byte of the header, or of this slot.
    fn byte(&self, offset: usize) -> &AtomicU8 {
        assert!(offset < self.memory.length());
        // SAFETY: it is within the mapping, and both processes reach it only as an atomic.
        unsafe { AtomicU8::from_ptr(self.memory.start().add(offset)) }
    }

    fn field(&self, offset: usize) -> *mut u8 {
        self.memory.start().wrapping_add(self.start + offset)
    }

    /// Takes the slot's call. Returns None if none is posted, a pair of the time and the frame if it
    /// may begin, and else its order.
    pub fn take(&self, takes_pipelined: bool) -> Done<Object> {
        if self.byte(self.start).load(Acquire) != POSTED {
            return Object::none();
        }
        // Either the agent sees that the call is taken, or this sees that it is withdrawn.
        self.byte(self.start).store(TAKEN, SeqCst);
        let (now, order) = (monotonic(), self.byte(self.start + ORDER).load(SeqCst));
        // SAFETY: both are within the slot, which the agent does not write again before an answer.
        let (begin_by, length) = unsafe {
            let length = u32::from_le_bytes(self.field(FRAME).cast::<[u8; 4]>().read());
            (f64::from_le_bytes(self.field(BEGIN_BY).cast::<[u8; 8]>().read()), length)
        };
        if now >= begin_by || !(order == NOW || order == PIPELINED && takes_pipelined) {
            return Object::integer(order.into());
        }
        let length = (FRAME_HEADER_BYTES + length as usize).min(SLOT_BYTES - FRAME);
        // SAFETY: as above.
        let frame =
            Object::bytes(unsafe { core::slice::from_raw_parts(self.field(FRAME), length) });
        Object::pair(&Object::float(now)?, &frame?)
    }

    /// Puts an answer in the slot, unless it is too long or the `output` pipe is not empty. Returns
    /// None then, and otherwise whether the agent sleeps.
    pub fn answer(&self, frame: &Object, began: f64, output: i32) -> Done<Object> {
        let (frame, mut unread) = (frame.memory(0)?, 0i32);
        // SAFETY: this request writes one integer.
        let is_quiet = unsafe { ffi::ioctl(output, ffi::FIONREAD, &raw mut unread) } == 0;
        if !is_quiet || unread != 0 || frame.length() > SLOT_BYTES - FRAME {
            return Object::none();
        }
        let took = ((monotonic() - began) as f32).to_le_bytes();
        // SAFETY: both fit in the slot, which the agent does not read before it is answered.
        unsafe {
            self.field(FRAME).copy_from(frame.start(), frame.length());
            self.field(TOOK).cast::<[u8; 4]>().write(took);
        }
        // Either the agent sees the state, or this sees that the agent sleeps.
        self.byte(self.start).store(ANSWERED, SeqCst);
        Object::bool(self.byte(AGENT_SLEEPS).load(SeqCst) != 0)
    }

    /// Polls until a call is posted, the agent asks it to sleep, or that time has come. Returns the
    /// time. Other threads run meanwhile.
    pub fn poll(&self, until: f64) -> Done<Object> {
        // SAFETY: nothing of Python's is touched before the GIL is taken back.
        let (thread, mut now) = (unsafe { ffi::PyEval_SaveThread() }, monotonic());
        while now < until
            && self.byte(self.start).load(Relaxed) != POSTED
            && self.byte(INSTANCE_SLEEPS).load(Relaxed) == 0
        {
            ffi::sched_yield();
            now = monotonic();
        }
        // SAFETY: it is this thread's state.
        unsafe { ffi::PyEval_RestoreThread(thread) };
        Object::float(now)
    }
}

/// Returns the same as Python's `time.monotonic`.
fn monotonic() -> f64 {
    let mut time = ffi::Timespec { seconds: 0, nanoseconds: 0 };
    // SAFETY: it writes just that.
    unsafe { ffi::clock_gettime(ffi::CLOCK_MONOTONIC, &mut time) };
    time.seconds as f64 + time.nanoseconds as f64 / 1e9
}
