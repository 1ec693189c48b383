//! What this machine has room for.

use levada_proto::cluster::Capacity;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::store;

/// Functions often wait rather than compute, so a node holds more instances than it has cores.
const SLOTS_A_CORE: u32 = 8;
const MIN_SLOTS: u32 = 64;

const STORE_FLOOR_BYTES: u64 = 256 << 20;

/// Each buffer is a mapping too, and Linux allows a process 65,530 by default.
const MAX_BUFFERS: u64 = 16_384;

/// What the operator allows. The machine decides the rest.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Allowance {
    pub slots: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub store_floor_bytes: Option<u64>,
}

impl Allowance {
    pub(crate) fn capacity(self) -> Capacity {
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        Capacity {
            slots: self.slots.unwrap_or((cores * SLOTS_A_CORE).max(MIN_SLOTS)),
            cores,
            memory_bytes: self.memory_bytes.unwrap_or_else(memory_bytes),
            quota_bytes: self.store_floor_bytes.unwrap_or(STORE_FLOOR_BYTES),
        }
    }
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
