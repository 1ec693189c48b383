//! Makes buffers within the store's limits, and keeps idle ones for the next value.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus::IntGauge;
use rustc_hash::FxHashMap;
use tokio::sync::watch;

use crate::buffer::{Buffer, Writer};
use crate::clearing::Clearing;
use crate::disk::Disk;
use crate::heap::HeapCount;
use crate::quota::Quota;

/// Disk space that is left to the journal: this much, or on a small disk one part in this many.
const KEPT_FREE_BYTES: u64 = 1 << 30;
const KEPT_FREE_SHARE: u64 = 20;

const FREEING_PATIENCE: Duration = Duration::from_millis(500);

/// How long an unused buffer keeps its memory.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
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

pub struct Options {
    pub quota: Arc<Quota>,
    /// The most buffers in memory and on disk together. Each takes a descriptor.
    pub max_buffers: usize,
    pub disk: Disk,
    pub spill_dir: PathBuf,
    pub max_spilled_bytes: u64,
    /// The gauges of live values, by tier.
    pub live_bytes: [IntGauge; 3],
}

pub(crate) struct Allocator {
    pub options: Options,
    state: Mutex<State>,
    /// How many buffers have been freed so far.
    pub freed: AtomicU64,
    /// The shared memory that is on loan.
    pub lent_bytes: AtomicU64,
    /// The small values on the heap.
    pub small_values: HeapCount,
    /// The copies of large values on the heap.
    pub copies: HeapCount,
    /// How many files on disk are being freed.
    freeing_on_disk: watch::Sender<usize>,
}

#[derive(Default)]
struct State {
    /// Idle buffers, oldest first.
    idle: FxHashMap<Class, Vec<Idle>>,
    buffers: usize,
    /// The shared memory that is allocated or promised, including that of idle buffers.
    memory_bytes: u64,
    spilled_bytes: u64,
    last_buffer: u32,
}

/// Buffers that can stand in for each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Class {
    pub pool: u64,
    pub writer: Writer,
    pub capacity: usize,
}

/// Shared memory that nothing uses.
pub(crate) struct Idle {
    pub buffer: Arc<Buffer>,
    /// How many of its bytes have pages.
    pub filled: usize,
    pub clearing: Clearing,
    since: Instant,
}

impl Allocator {
    pub fn new(options: Options) -> Arc<Self> {
        let (state, freed, lent_bytes, small_values, copies, freeing_on_disk) = Default::default();
        Arc::new(Self { options, state, freed, lent_bytes, small_values, copies, freeing_on_disk })
    }

    /// Returns the part of the quota that small values leave for buffers. They count in whole MiB.
    fn quota_bytes(&self) -> u64 {
        self.options.quota.bytes().saturating_sub(self.small_values.bytes() >> 20 << 20)
    }

    pub fn live_bytes(&self, tier: Tier) -> &IntGauge {
        &self.options.live_bytes[tier as usize]
    }

    pub fn is_over_quota(&self) -> bool {
        self.state.lock().memory_bytes > self.quota_bytes()
    }

    pub fn is_out_of_files(&self) -> bool {
        self.state.lock().buffers >= self.options.max_buffers
    }

    /// Frees the buffers that have been idle for too long, or with None all idle ones.
    pub fn free_idle_at(&self, now: Option<Instant>) {
        let has_expired = |idle: &Idle| now.is_none_or(|now| now >= idle.since + IDLE_TIMEOUT);
        self.free_idle(&mut self.state.lock(), has_expired);
    }

    /// Makes a buffer on disk, if the disk and the limits have room for it.
    pub fn take_on_disk(&self, length: usize) -> io::Result<Arc<Buffer>> {
        self.reserve_on_disk(length)?;
        let buffer = self.add_on_disk(|id| Buffer::on_disk(id, length, &self.options.spill_dir));
        buffer.inspect_err(|_| self.release_on_disk(length))
    }

    /// Makes a buffer of a file, whose bytes have been reserved.
    pub fn adopt_on_disk(&self, file: &File, length: usize) -> io::Result<Arc<Buffer>> {
        self.add_on_disk(|id| Buffer::new(id, length, file.try_clone()?))
    }

    fn add_on_disk(&self, make: impl FnOnce(u32) -> io::Result<Buffer>) -> io::Result<Arc<Buffer>> {
        let state = &mut *self.state.lock();
        if state.buffers >= self.options.max_buffers {
            return Err(io::Error::other("too many files are open"));
        }
        state.add_buffer(make)
    }

    pub fn reserve_on_disk(&self, length: usize) -> io::Result<()> {
        self.check_free_disk(length)?;
        let spilled_bytes = &mut self.state.lock().spilled_bytes;
        if !self.is_within_spill_limit(*spilled_bytes, length) {
            return Err(io::Error::other("it would go over --spill-limit"));
        }
        *spilled_bytes += length as u64;
        Ok(())
    }

    /// Returns true if `reserve_on_disk` would succeed now.
    pub fn could_reserve_on_disk(&self, length: usize) -> bool {
        self.check_free_disk(length).is_ok()
            && self.is_within_spill_limit(self.state.lock().spilled_bytes, length)
    }

    fn is_within_spill_limit(&self, spilled_bytes: u64, length: usize) -> bool {
        spilled_bytes.saturating_add(length as u64) <= self.options.max_spilled_bytes
    }

    /// Waits a little for the files that are being freed to give their blocks back.
    pub async fn wait_for_disk(&self) {
        let mut count = self.freeing_on_disk.subscribe();
        _ = tokio::time::timeout(FREEING_PATIENCE, count.wait_for(|count| *count == 0)).await;
    }

    pub fn release_on_disk(&self, length: usize) {
        self.state.lock().spilled_bytes -= length as u64;
    }

    /// Checks that the disk would still have the journal's room after so many bytes.
    fn check_free_disk(&self, length: usize) -> io::Result<()> {
        let disk = rustix::fs::statvfs(&self.options.spill_dir)?;
        let kept_free =
            (disk.f_blocks.saturating_mul(disk.f_frsize) / KEPT_FREE_SHARE).min(KEPT_FREE_BYTES);
        // Some file systems give no sizes.
        if disk.f_blocks > 0
            && disk.f_bavail.saturating_mul(disk.f_frsize) < kept_free.saturating_add(length as u64)
        {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        Ok(())
    }

    /// Returns a buffer of shared memory, with pages promised for all of `length`. None if that would
    /// go over the quota.
    pub fn take_in_memory(&self, class: Class, length: usize) -> Option<Idle> {
        let (state, quota) = (&mut *self.state.lock(), self.quota_bytes());
        let has_room = |state: &State| {
            state.buffers < self.options.max_buffers && state.memory_bytes + length as u64 <= quota
        };
        let (could_add, is_within_quota) = (has_room(state), state.memory_bytes <= quota);
        if let Some(list) = state.idle.get_mut(&class).filter(|_| is_within_quota) {
            let fits = |idle: &Idle| idle.filled >= length;
            let clear = list.iter().rposition(|idle| fits(idle) && idle.clearing.is_done());
            // With one spare buffer, runs that follow each other never wait for a clearing.
            let should_wait = !could_add || list.len() > 1;
            if let Some(index) =
                clear.or_else(|| list.iter().position(fits).filter(|_| should_wait))
            {
                return Some(list.remove(index));
            }
        }
        if !has_room(state) {
            self.free_idle(state, |_| true);
        }
        if !has_room(state) {
            return None;
        }
        let smaller =
            state.idle.get_mut(&class).and_then(|list| list.pop_if(|it| it.filled < length));
        let idle = match smaller {
            Some(idle) => idle,
            None => {
                let make = |id| Buffer::in_memory(id, class.capacity, class.writer);
                let (buffer, clearing) = (state.add_buffer(make).ok()?, Clearing::default());
                Idle { buffer, filled: 0, clearing, since: Instant::now() }
            }
        };
        state.memory_bytes += (length - idle.filled) as u64;
        Some(idle)
    }

    /// Takes shared memory back, to be used again once `clearing` is done.
    pub fn give_back(&self, buffer: Arc<Buffer>, class: Class, filled: usize, clearing: Clearing) {
        let idle = Idle { buffer, filled, clearing, since: Instant::now() };
        self.state.lock().idle.entry(class).or_default().push(idle);
    }

    pub fn free_on_disk(&self, buffer: Arc<Buffer>) {
        let state = &mut *self.state.lock();
        state.buffers -= 1;
        state.spilled_bytes -= buffer.capacity as u64;
        self.free(buffer, Clearing::default());
    }

    fn free_idle(&self, state: &mut State, unwanted: impl Fn(&Idle) -> bool) {
        let State { idle, buffers, memory_bytes, .. } = state;
        for idle in idle.values_mut().flat_map(|list| list.extract_if(.., |idle| unwanted(idle))) {
            *buffers -= 1;
            *memory_bytes -= idle.filled as u64;
            self.free(idle.buffer, idle.clearing);
        }
        idle.retain(|_, list| !list.is_empty());
    }

    /// Frees a buffer's pages by punching a hole. Closing it would free nothing, as instances keep
    /// it mapped until their next call.
    fn free(&self, buffer: Arc<Buffer>, clearing: Clearing) {
        self.freed.fetch_add(1, Ordering::Relaxed);
        let (disk, length) = (self.options.disk.clone(), buffer.capacity.next_multiple_of(1 << 16));
        if let Ok(tokio) = tokio::runtime::Handle::try_current() {
            let freeing = (!buffer.is_in_memory()).then(|| self.freeing_on_disk.clone());
            freeing.iter().for_each(|count| count.send_modify(|count| *count += 1));
            // The buffer is unmapped afterwards, when it has no pages left to make that slow.
            tokio.spawn(async move {
                // A clearing that went on would bring the pages back.
                clearing.wait().await;
                _ = disk.punch(&buffer.file, length as u64).await;
                freeing.iter().for_each(|count| count.send_modify(|count| *count -= 1));
            });
        }
    }
}

impl State {
    fn add_buffer(
        &mut self,
        make: impl FnOnce(u32) -> io::Result<Buffer>,
    ) -> io::Result<Arc<Buffer>> {
        self.last_buffer = self.last_buffer.checked_add(1).ok_or(io::ErrorKind::QuotaExceeded)?;
        let buffer = make(self.last_buffer)?;
        self.buffers += 1;
        Ok(Arc::new(buffer))
    }
}

/// Bytes that count against the disk's limits until this is dropped.
pub(crate) struct Reservation {
    allocator: Arc<Allocator>,
    length: usize,
}

impl Reservation {
    pub fn new(allocator: &Arc<Allocator>) -> Self {
        Self { allocator: allocator.clone(), length: 0 }
    }

    pub fn length(&self) -> usize {
        self.length
    }

    pub fn grow(&mut self, bytes: usize) -> io::Result<()> {
        self.allocator.reserve_on_disk(bytes).map(|()| self.length += bytes)
    }

    /// Leaves the bytes counted, for a buffer that will release them.
    pub fn hand_over(&mut self) {
        self.length = 0;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.allocator.release_on_disk(self.length);
    }
}
