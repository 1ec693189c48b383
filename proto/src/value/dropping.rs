//! Frees large values on a thread of their own. To free a tree of a million items, or a GiB of
//! pages, takes tens of milliseconds, and any thread may hold the last reference.

use std::sync::{LazyLock, mpsc};

/// Freeing less than this takes about a millisecond at most.
const LARGE_BYTES: u64 = 1 << 20;

type Garbage = Box<dyn Send>;

/// The queue of the thread that drops values. If the thread cannot start, each send fails, and the
/// sender drops its garbage itself.
static QUEUE: LazyLock<mpsc::Sender<Garbage>> = LazyLock::new(|| {
    let (sender, garbage) = mpsc::channel();
    let thread = std::thread::Builder::new().name("drops".into());
    _ = thread.spawn(move || garbage.into_iter().for_each(drop));
    sender
});

/// Takes `contents` and drops them on another thread, if `bytes` is large. That thread has no async
/// runtime, so they may hold nothing of the store.
#[inline]
pub fn drop_elsewhere_if_large<T: Default + Send + 'static>(bytes: u64, contents: &mut T) {
    if bytes > LARGE_BYTES {
        _ = QUEUE.send(Box::new(std::mem::take(contents)));
    }
}

#[cfg(test)]
mod tests {
    use std::thread::{self, ThreadId};

    use bytes::Bytes;

    use super::*;
    use crate::{Blob, Value};

    struct Witness(mpsc::Sender<ThreadId>);

    impl AsRef<[u8]> for Witness {
        fn as_ref(&self) -> &[u8] {
            b"x"
        }
    }

    impl Drop for Witness {
        fn drop(&mut self) {
            _ = self.0.send(thread::current().id());
        }
    }

    #[test]
    fn only_a_large_list_is_dropped_on_another_thread() {
        for (length, is_here) in [(10, true), (1_000_000, false)] {
            let (sender, dropped_on) = mpsc::channel();
            let mut items = vec![Value::Null; length];
            items.push(Value::Bytes(Blob::Heap(Bytes::from_owner(Witness(sender)))));
            drop(Value::list(items));
            assert_eq!(dropped_on.recv().unwrap() == thread::current().id(), is_here);
        }
    }
}
