//! Holds values that are too large to travel inside messages: in shared memory within the quota,
//! then on disk, then in a remote store.
//!
//! Fresh shared memory is slower than a copy, so buffers are used again and stay mapped. A mapping
//! cannot be taken back, so a buffer keeps to one version of one workflow, and to one writer.

mod buffer;
mod cell;
mod lease;
mod pool;
mod quota;
mod remote;
mod spill;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

pub(crate) use buffer::{Buffer, sealed_memory};
pub(crate) use cell::Cell;
use lease::Lease;
pub(crate) use lease::Loan;
use parking_lot::Mutex;
pub(crate) use pool::{Opened, Pool, open};
use prometheus::IntGauge;
pub(crate) use quota::Quota;
pub(crate) use remote::Remote;
use rustc_hash::FxHashMap;

use crate::disk::Disk;

/// How long an unused buffer keeps its memory.
const IDLE_LIFE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tier {
    Memory,
    Disk,
    Remote,
}

impl Tier {
    pub const ALL: [Self; 3] = [Self::Memory, Self::Disk, Self::Remote];

    pub fn name(self) -> &'static str {
        ["memory", "disk", "remote"][self as usize]
    }
}

pub(crate) struct Options {
    pub quota: Arc<Quota>,
    /// In memory and on disk. Each takes a descriptor.
    pub max_buffers: usize,
    pub disk: Disk,
    pub spill_dir: PathBuf,
    pub max_spilled_bytes: u64,
    pub remote: Option<Arc<Remote>>,
    /// By tier.
    pub live_bytes: [IntGauge; 3],
}

pub(crate) struct Store {
    options: Options,
    state: Mutex<State>,
    /// How many buffers have been freed so far.
    freed: AtomicU64,
    /// Of shared memory.
    lent_bytes: AtomicU64,
}

#[derive(Default)]
struct State {
    /// Oldest first.
    idle: FxHashMap<Class, Vec<Idle>>,
    /// By length and serial.
    cells: BTreeMap<(usize, u64), Weak<Cell>>,
    buffers: usize,
    /// Pages that are allocated or promised, of idle buffers too.
    memory_bytes: u64,
    spilled_bytes: u64,
    last_buffer: u32,
    /// Of pools and cells.
    last_serial: u64,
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
    pub fn start(options: Options) -> Arc<Self> {
        let store = Arc::new(Self {
            options,
            state: Mutex::default(),
            freed: 0.into(),
            lent_bytes: 0.into(),
        });
        tokio::spawn(store.clone().keep_within_quota());
        store
    }

    pub fn new_pool(self: &Arc<Self>) -> Pool {
        Pool { store: self.clone(), id: self.state.lock().next_serial() }
    }

    /// To be called about once a second.
    pub fn tidy(&self, now: Instant) {
        self.free_idle(&mut self.state.lock(), |idle| now >= idle.since + IDLE_LIFE);
        if self.is_over_quota() {
            self.options.quota.bell.notify_one();
        }
    }

    /// For when the agent stops, and its values have been dropped.
    pub async fn finish(&self) {
        if let Some(remote) = &self.options.remote {
            remote.finish().await;
        }
    }

    fn live(&self, tier: Tier) -> &IntGauge {
        &self.options.live_bytes[tier as usize]
    }

    fn is_over_quota(&self) -> bool {
        self.state.lock().memory_bytes > self.options.quota.bytes()
    }

    /// None if that would go over the quota.
    async fn lease_memory(
        self: &Arc<Self>,
        pool: u64,
        writer: Writer,
        length: usize,
    ) -> Option<Lease> {
        if length as u64 > self.options.quota.bytes() {
            return None;
        }
        let class = Class { pool, writer, capacity: length.next_power_of_two() };
        let (buffer, filled) = self.take(class, length)?;
        let lease = Lease::new(self.clone(), buffer, length, Some((class, filled.max(length))));
        if filled < length {
            // Whoever touches a page first is charged for it, and that must not be the function.
            self.options.disk.allocate(&lease.buffer.file, length as u64).await.ok()?;
        }
        Some(lease)
    }

    /// A buffer, and how much of it has pages already. The rest of `length` is promised to it.
    fn take(&self, class: Class, length: usize) -> Option<(Arc<Buffer>, usize)> {
        let (state, quota) = (&mut *self.state.lock(), self.options.quota.bytes());
        if let Some(list) = state.idle.get_mut(&class).filter(|_| state.memory_bytes <= quota)
            && let Some(idle) = list.pop_if(|idle| idle.filled >= length)
        {
            return Some((idle.buffer, idle.filled));
        }
        let has_room = |state: &State| {
            state.buffers < self.options.max_buffers && state.memory_bytes + length as u64 <= quota
        };
        if !has_room(state) {
            self.free_idle(state, |_| true);
        }
        if !has_room(state) {
            return None;
        }
        let (buffer, filled) = match state.idle.get_mut(&class).and_then(Vec::pop) {
            Some(idle) => (idle.buffer, idle.filled),
            None => (state.add_buffer(|id| Buffer::in_memory(id, class.capacity)).ok()?, 0),
        };
        state.memory_bytes += length.saturating_sub(filled) as u64;
        Some((buffer, filled))
    }

    fn give_back(&self, buffer: Arc<Buffer>, reuse: Option<(Class, usize)>) {
        let state = &mut *self.state.lock();
        match reuse {
            Some((class, filled)) => state.idle.entry(class).or_default().push(Idle {
                buffer,
                filled,
                since: Instant::now(),
            }),
            None => {
                state.buffers -= 1;
                state.spilled_bytes -= buffer.capacity as u64;
                self.free(&buffer);
            }
        }
    }

    fn free_idle(&self, state: &mut State, unwanted: impl Fn(&Idle) -> bool) {
        let State { idle, buffers, memory_bytes, .. } = state;
        for idle in idle.values_mut().flat_map(|list| list.extract_if(.., |idle| unwanted(idle))) {
            *buffers -= 1;
            *memory_bytes -= idle.filled as u64;
            self.free(&idle.buffer);
        }
        idle.retain(|_, list| !list.is_empty());
    }

    /// Instances keep it mapped until their next call, so closing it would free nothing.
    fn free(&self, buffer: &Buffer) {
        self.freed.fetch_add(1, Ordering::Relaxed);
        let (disk, file, capacity) =
            (self.options.disk.clone(), buffer.file.clone(), buffer.capacity);
        if let Ok(tokio) = tokio::runtime::Handle::try_current() {
            tokio.spawn(async move {
                disk.punch(&file, capacity.next_multiple_of(1 << 16) as u64).await
            });
        }
    }

    fn remember(&self, length: usize, cell: Weak<Cell>) -> u64 {
        let state = &mut *self.state.lock();
        let serial = state.next_serial();
        state.cells.insert((length, serial), cell);
        serial
    }

    fn forget(&self, length: usize, serial: u64) {
        self.state.lock().cells.remove(&(length, serial));
    }
}

impl State {
    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    fn add_buffer(
        &mut self,
        make: impl FnOnce(u32) -> std::io::Result<Buffer>,
    ) -> std::io::Result<Arc<Buffer>> {
        self.last_buffer =
            self.last_buffer.checked_add(1).ok_or(std::io::ErrorKind::QuotaExceeded)?;
        let buffer = make(self.last_buffer)?;
        self.buffers += 1;
        Ok(Arc::new(buffer))
    }
}

#[cfg(test)]
mod tests;
