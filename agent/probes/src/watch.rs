//! Choosing the cgroups that the probes record, and reading what they saw.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use aya::maps::{HashMap, MapData};
use parking_lot::Mutex;

use crate::layout::{MAX_WATCHES, Slot};
use crate::load::Loaded;
use crate::slots::Slots;
use crate::{Error, Events};

/// The loaded probes. They stay attached until this and every [`Watch`] are dropped. Each load has
/// its own maps, so agents on one host do not disturb each other.
pub struct Probes(Arc<Shared>);

struct Shared {
    slots: Slots,
    table: Mutex<Table>,
    page_bytes: u64,
    _links: Vec<OwnedFd>,
}

struct Table {
    watched: HashMap<MapData, u64, u32>,
    /// The unused slots, oldest first: a probe on another CPU may still be writing to one that was
    /// just freed.
    free: VecDeque<u32>,
}

impl Probes {
    pub fn load() -> Result<(Probes, Events), Error> {
        let Loaded { links, watched, slots, ring } = Loaded::new()?;
        let table = Mutex::new(Table { watched, free: (0..MAX_WATCHES).collect() });
        let page_bytes = rustix::param::page_size() as u64;
        Ok((Self(Arc::new(Shared { slots, table, page_bytes, _links: links })), Events(ring)))
    }

    /// Starts recording a cgroup. `cgroup_id` is the inode of a memory cgroup's folder, v1 or v2.
    /// Only its own processes trigger the probes, not those of memory cgroups below it.
    pub fn watch(&self, cgroup_id: u64) -> Result<Watch, Error> {
        let mut table = self.0.table.lock();
        if table.watched.get(&cgroup_id, 0).is_ok() {
            return Err(Error::AlreadyWatched(cgroup_id));
        }
        let index = *table.free.front().ok_or(Error::Full)?;
        let Slot { peak_pages, latest_pages, warn_pages } = self.0.slots.get(index);
        for word in [peak_pages, latest_pages, warn_pages] {
            word.store(0, SeqCst);
        }
        let inserted = table.watched.insert(cgroup_id, index, 0);
        inserted.map_err(|error| Error::refused("watch a cgroup", error))?;
        table.free.pop_front();
        Ok(Watch { shared: Arc::clone(&self.0), cgroup_id, index })
    }
}

/// Records one cgroup until it is dropped. None of its methods makes a system call.
pub struct Watch {
    shared: Arc<Shared>,
    cgroup_id: u64,
    index: u32,
}

impl Watch {
    /// Returns the highest charge in bytes since the last call, or 0 if none was ever seen. The
    /// next peak starts from the latest charge seen.
    pub fn take_peak(&self) -> u64 {
        let slot = self.slot();
        // In two steps, so that a sample taken in between is not overwritten by an older one.
        let peak_pages = slot.peak_pages.swap(0, SeqCst);
        slot.peak_pages.fetch_max(slot.latest_pages.load(SeqCst), SeqCst);
        peak_pages * self.shared.page_bytes
    }

    /// Asks for one [`Event::Near`](crate::Event::Near) when a charge above `bytes` is next seen.
    pub fn warn_at(&self, bytes: Option<u64>) {
        let pages = bytes.map_or(0, |bytes| bytes / self.shared.page_bytes + 1);
        self.slot().warn_pages.store(pages, SeqCst);
    }

    fn slot(&self) -> &Slot {
        self.shared.slots.get(self.index)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut table = self.shared.table.lock();
        // A slot that the probes can still reach must not go to another cgroup.
        if table.watched.remove(&self.cgroup_id).is_ok() {
            table.free.push_back(self.index);
        }
    }
}
