//! A bound on the memory that inputs take, from their upload to the end of their runs.

use std::sync::Arc;

use levada_proto::limits::INLINE_BYTES;
use parking_lot::Mutex;

/// Inputs up to this size always pass, since the number of runs bounds them.
pub(super) const SMALL_BYTES: u64 = 32 << 10;

pub(crate) struct InputBudget {
    limit_bytes: u64,
    used: Mutex<Used>,
}

#[derive(Clone, Copy, Default)]
struct Used {
    bytes: u64,
    /// One input at a time may be larger than the whole budget. It is not in `bytes`, so that it
    /// shuts no others out.
    oversized: u32,
}

/// One input's share of the budget, which is released when this is dropped.
pub(super) struct Charge {
    budget: Arc<InputBudget>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    bytes: u64,
    /// The size that the input is known to reach.
    expected_bytes: u64,
    share: Used,
    was_refused: bool,
}

impl InputBudget {
    pub fn new(limit_bytes: u64) -> Arc<Self> {
        Arc::new(Self { limit_bytes, used: Mutex::default() })
    }

    pub(super) fn open(self: &Arc<Self>) -> Charge {
        Charge { budget: self.clone(), state: Mutex::default() }
    }

    fn share_for(&self, bytes: u64, expected_bytes: u64) -> Used {
        match bytes {
            ..=SMALL_BYTES => Used::default(),
            _ if bytes.max(expected_bytes) > self.limit_bytes => Used { bytes: 0, oversized: 1 },
            _ => Used { bytes, oversized: 0 },
        }
    }

    /// True if an input may go from one share to another.
    fn allows(&self, from: Used, to: Used) -> bool {
        let used = self.used.lock();
        (to.bytes <= from.bytes || used.bytes - from.bytes + to.bytes <= self.limit_bytes)
            && (to.oversized <= from.oversized || used.oversized == 0)
    }
}

impl Charge {
    /// Notes the length that a client has announced, and returns false if that has no room now. It
    /// takes no room, as the client may never send it.
    pub fn expect(&self, bytes: u64) -> bool {
        self.state.lock().expected_bytes = bytes;
        self.budget.allows(Used::default(), self.budget.share_for(bytes, bytes))
    }

    /// Adds to the share, or returns false if the budget has no room.
    pub fn add(&self, bytes: u64) -> bool {
        let state = &mut *self.state.lock();
        let share = self.budget.share_for(state.bytes + bytes, state.expected_bytes);
        let fits = self.budget.allows(state.share, share);
        match fits {
            true => self.change(state, state.bytes + bytes, share),
            false => state.was_refused = true,
        }
        fits
    }

    /// Takes bytes off the share that have left the heap.
    pub fn refund(&self, bytes: u64) {
        let left = self.state.lock().bytes.saturating_sub(bytes);
        self.set(left);
    }

    /// Returns the size past which bytes should go to the disk as they arrive.
    pub fn upload_threshold(&self) -> u64 {
        (self.budget.limit_bytes / 4).max(INLINE_BYTES as u64)
    }

    /// Sets the share of an input that has arrived whole. One that came as oversized stays so if it
    /// would fill the budget otherwise.
    pub fn set(&self, bytes: u64) {
        let (state, share) = (&mut *self.state.lock(), self.budget.share_for(bytes, 0));
        let stays_oversized = state.share.oversized > 0 && !self.budget.allows(state.share, share);
        self.change(state, bytes, if stays_oversized { state.share } else { share });
    }

    pub fn was_refused(&self) -> bool {
        self.state.lock().was_refused
    }

    fn change(&self, state: &mut State, bytes: u64, share: Used) {
        let used = &mut *self.budget.used.lock();
        used.bytes = used.bytes - state.share.bytes + share.bytes;
        used.oversized = used.oversized - state.share.oversized + share.oversized;
        (state.bytes, state.share) = (bytes, share);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn only_what_has_arrived_takes_room_and_one_oversized_input_shuts_no_others_out() {
        let budget = InputBudget::new(10 * MIB);
        let [slow, huge, usual, late] = [(); 4].map(|()| budget.open());
        assert!(slow.expect(500 * MIB) && slow.add(3));
        assert!(huge.expect(200 * MIB) && huge.add(100 * MIB));
        assert!(usual.expect(9 * MIB) && usual.add(9 * MIB));
        assert!(!late.expect(2 * MIB) && !late.expect(20 * MIB) && !slow.add(MIB));
        huge.set(5 * MIB);
        assert!(late.expect(MIB), "the budget is not overdrawn");
        drop(huge);
        assert!(slow.add(MIB) && late.expect(MIB) && late.add(MIB) && !late.add(MIB));
    }
}
