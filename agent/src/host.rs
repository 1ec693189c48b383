//! What this machine has room for.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::instances::Room;
use crate::store;

/// Functions often wait rather than compute, so a node holds more instances than it has cores.
const SLOTS_A_CORE: u32 = 8;
const MIN_SLOTS: u32 = 64;

/// Each buffer is a mapping too, and Linux allows a process 65,530 by default.
const MAX_BUFFERS: u64 = 16_384;

pub(crate) fn room() -> Room {
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    Room { slots: (cores * SLOTS_A_CORE).max(MIN_SLOTS), memory_bytes: memory_bytes() }
}

/// Raises the limit on open files as far as it goes, and gives the store half of that.
pub(crate) fn store_limits() -> store::Limits {
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    store::Limits { bytes: memory_bytes() / 2, buffers: (files / 2).min(MAX_BUFFERS) as usize }
}

fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram as u64 * u64::from(system.mem_unit)
}
