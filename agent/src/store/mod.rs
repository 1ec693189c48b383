//! Shared memory for values that are too large to travel inside messages.
//!
//! Fresh shared memory is slower than a copy, so buffers are used again and stay mapped. A mapping
//! cannot be taken back, so a buffer keeps to one version of one workflow, and to one writer.

mod buffer;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

pub(crate) use buffer::Buffer;
use levada_proto::Blob;
use levada_proto::limits::INLINE_BYTES;
use levada_proto::value::Stored;
use parking_lot::Mutex;
use prometheus::IntGauge;
use rustc_hash::FxHashMap;

use crate::disk::{Disk, aside_if_large};

/// How long an unused buffer keeps its memory.
const IDLE_LIFE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub bytes: u64,
    /// Each takes a descriptor.
    pub buffers: usize,
}

pub(crate) struct Store {
    limits: Limits,
    disk: Disk,
    state: Mutex<State>,
    /// How many buffers have been freed so far.
    freed: AtomicU64,
    live_bytes: IntGauge,
}

#[derive(Default)]
struct State {
    /// Oldest first.
    idle: FxHashMap<Class, Vec<Idle>>,
    buffers: usize,
    /// Pages that are allocated or promised, of idle buffers too.
    bytes: u64,
    last_buffer: u32,
    last_pool: u64,
}

/// Buffers that can stand in for each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Class {
    pool: u64,
    writer: Writer,
    capacity: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Writer {
    Agent,
    Instance(u64),
}

struct Idle {
    buffer: Arc<Buffer>,
    filled: usize,
    since: Instant,
}

impl Store {
    pub fn new(limits: Limits, disk: Disk, live_bytes: IntGauge) -> Arc<Self> {
        Arc::new(Self { limits, disk, state: Mutex::default(), freed: 0.into(), live_bytes })
    }

    pub fn new_pool(self: &Arc<Self>) -> Pool {
        let mut state = self.state.lock();
        state.last_pool += 1;
        Pool { store: self.clone(), id: state.last_pool }
    }

    pub fn free_unused(&self, now: Instant) {
        self.free_idle(&mut self.state.lock(), |idle| now >= idle.since + IDLE_LIFE);
    }

    fn free_idle(&self, state: &mut State, unwanted: impl Fn(&Idle) -> bool) {
        let State { idle, buffers, bytes, .. } = state;
        for idle in idle.values_mut().flat_map(|list| list.extract_if(.., |idle| unwanted(idle))) {
            *buffers -= 1;
            *bytes -= idle.filled as u64;
            self.freed.fetch_add(1, Ordering::Relaxed);
            let (disk, file) = (self.disk.clone(), idle.buffer.file.clone());
            let capacity = idle.buffer.capacity() as u64;
            tokio::spawn(async move { disk.punch(&file, capacity).await });
        }
        idle.retain(|_, list| !list.is_empty());
    }

    /// A buffer, and how much of it has pages already. The rest of `length` is promised to it.
    fn take(&self, class: Class, length: usize) -> Option<(Arc<Buffer>, usize)> {
        let state = &mut *self.state.lock();
        if let Some(list) = state.idle.get_mut(&class)
            && let Some(idle) = list.pop_if(|idle| idle.filled >= length)
        {
            return Some((idle.buffer, idle.filled));
        }
        let has_room = |state: &State| {
            state.buffers < self.limits.buffers && state.bytes + length as u64 <= self.limits.bytes
        };
        if !has_room(state) {
            self.free_idle(state, |_| true);
        }
        if !has_room(state) {
            return None;
        }
        let (buffer, filled) = match state.idle.get_mut(&class).and_then(Vec::pop) {
            Some(idle) => (idle.buffer, idle.filled),
            None => {
                state.last_buffer = state.last_buffer.checked_add(1)?;
                let buffer = Buffer::create(state.last_buffer, class.capacity).ok()?;
                state.buffers += 1;
                (Arc::new(buffer), 0)
            }
        };
        state.bytes += (length - filled) as u64;
        Some((buffer, filled))
    }
}

/// The buffers of one version of a workflow.
#[derive(Clone)]
pub(crate) struct Pool {
    store: Arc<Store>,
    id: u64,
}

impl Pool {
    /// None if the store is full. The bytes then travel inside messages, which is only slower.
    pub async fn lease(&self, writer: Writer, length: usize) -> Option<Lease> {
        if length == 0 || length as u64 > self.store.limits.bytes {
            return None;
        }
        let class = Class { pool: self.id, writer, capacity: length.next_power_of_two() };
        let (buffer, filled) = self.store.take(class, length)?;
        self.store.live_bytes.add(length as i64);
        let store = self.store.clone();
        let lease = Lease { store, class, buffer, length, filled: filled.max(length) };
        if filled < length {
            // Whoever touches a page first is charged for it, and that must not be the function.
            self.store.disk.allocate(&lease.buffer.file, length as u64).await.ok()?;
        }
        Some(lease)
    }

    /// Moves large bytes into shared memory, so that each reader need not be sent a copy.
    pub async fn adopt(&self, bytes: bytes::Bytes) -> Blob {
        if bytes.len() > INLINE_BYTES
            && let Some(mut lease) = self.lease(Writer::Agent, bytes.len()).await
        {
            let length = bytes.len() as u64;
            let copy = move || {
                lease.bytes_mut().copy_from_slice(&bytes);
                lease.into_blob()
            };
            return aside_if_large(length, copy).await;
        }
        Blob::Heap(bytes)
    }

    /// The lease behind a blob, if instances of this pool may map it.
    pub fn lease_of<'a>(&self, blob: &'a Blob) -> Option<&'a Arc<Lease>> {
        blob.stored_as::<Prefix>().map(|prefix| &prefix.lease).filter(|l| l.class.pool == self.id)
    }

    /// Changes whenever a buffer has been freed.
    pub fn freed(&self) -> u64 {
        self.store.freed.load(Ordering::Relaxed)
    }
}

/// The use of a buffer, until this is dropped.
pub(crate) struct Lease {
    store: Arc<Store>,
    class: Class,
    pub buffer: Arc<Buffer>,
    length: usize,
    filled: usize,
}

impl Lease {
    pub fn into_blob(self) -> Blob {
        Blob::Stored(Arc::new(Prefix { length: self.length, lease: Arc::new(self) }))
    }

    /// None if `length` is more than was leased.
    pub fn prefix(self: &Arc<Self>, length: usize) -> Option<Blob> {
        (length <= self.length)
            .then(|| Blob::Stored(Arc::new(Prefix { lease: self.clone(), length })))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.store.live_bytes.sub(self.length as i64);
        let idle = Idle { buffer: self.buffer.clone(), filled: self.filled, since: Instant::now() };
        self.store.state.lock().idle.entry(self.class).or_default().push(idle);
    }
}

struct Prefix {
    lease: Arc<Lease>,
    length: usize,
}

impl Stored for Prefix {
    fn bytes(&self) -> &[u8] {
        &self.lease.bytes()[..self.length]
    }
}

#[cfg(test)]
mod tests;
