//! Keeps long parsing, and reads from a disk or further, off a thread that must not stall.

use std::cell::RefCell;

use super::{Blob, Value};

thread_local! {
    static MODE: RefCell<Mode> = const { RefCell::new(Mode::Wait) };
}

enum Mode {
    Wait,
    Postpone(Option<Value>),
}

/// Does the work, unless it looks inside a value that would make it wait. Then the error is that
/// value: `prepare` it elsewhere, and do the work again.
pub fn unless_slow<T>(work: impl FnOnce() -> T) -> Result<T, Value> {
    MODE.set(Mode::Postpone(None));
    let result = work();
    match MODE.replace(Mode::Wait) {
        Mode::Postpone(Some(slow)) => Err(slow),
        _ => Ok(result),
    }
}

pub(super) fn postpones(slow: &Value) -> bool {
    MODE.with_borrow_mut(|mode| match mode {
        Mode::Wait => false,
        Mode::Postpone(first) => {
            first.get_or_insert_with(|| slow.clone());
            true
        }
    })
}

impl Value {
    /// Blocks. An error is kept for whoever looks inside next.
    pub fn prepare(&self) {
        if let Ok(Self::Bytes(Blob::Stored(stored))) = self.unpacked() {
            stored.fetch();
        }
    }
}
