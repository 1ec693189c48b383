//! Keeps long parsing off a thread that must not stall.

use std::cell::RefCell;

use super::Value;
use crate::limits::LARGE_BYTES;

thread_local! {
    static MODE: RefCell<Mode> = const { RefCell::new(Mode::Parse) };
}

enum Mode {
    Parse,
    Postpone(Option<Value>),
}

/// Does the work, unless it looks inside a large document that is not parsed yet. Then the error
/// is that document: unpack it elsewhere, and do the work again.
pub fn unless_long_parsing<T>(work: impl FnOnce() -> T) -> Result<T, Value> {
    MODE.set(Mode::Postpone(None));
    let result = work();
    match MODE.replace(Mode::Parse) {
        Mode::Postpone(Some(document)) => Err(document),
        _ => Ok(result),
    }
}

pub(super) fn postpones(document: &Value, text_bytes: usize) -> bool {
    text_bytes as u64 > LARGE_BYTES
        && MODE.with_borrow_mut(|mode| match mode {
            Mode::Parse => false,
            Mode::Postpone(first) => {
                first.get_or_insert_with(|| document.clone());
                true
            }
        })
}
