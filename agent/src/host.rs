//! What this machine has room for, and the agent's own share of it.

use levada_instance::Equipment;
use levada_proto::cluster::Capacity;
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// The default number of instances for each core. Functions often wait rather than compute.
const SLOTS_A_CORE: u32 = 8;
const MIN_SLOTS: u32 = 64;
/// By default there is a thread for every two cores, since functions need the others, up to this.
const MAX_DEFAULT_THREADS: u32 = 16;

/// The store's floor by default, and the reserve, are each one part in this many of the memory.
const SHARE: u64 = 16;

/// The most buffers in the store. Each may be a mapping, and Linux allows a process 65,530 of those
/// by default.
const MAX_BUFFERS: u64 = 16_384;

/// The agent's nice value. It weighs as much as 28 ordinary processes: about the instances that a
/// core can have.
const NICE: i32 = -15;

/// The resources that the operator allows the agent. The machine decides what is left unset.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Allowance {
    pub slots: Option<u32>,
    /// The most threads that drive runs.
    pub threads: Option<u8>,
    pub memory_bytes: Option<u64>,
    pub store_floor_bytes: Option<u64>,
    pub spill_limit_bytes: Option<u64>,
    /// The remote store's URL, as `s3://BUCKET/PREFIX`.
    pub remote_store: Option<String>,
    /// The number of a function's calls after which its instances' limits are lowered. 0 means
    /// never.
    pub reclaim_after: Option<u32>,
    pub no_probes: bool,
    pub equipment: Equipment,
    /// Where installed packages outlast the agent, if its own folder does not.
    pub package_cache: Option<std::path::PathBuf>,
}

/// The node's memory, in three parts that add up to it.
pub(crate) struct Budget {
    /// What the `memory` of all instances may add up to.
    pub instance_bytes: u64,
    pub floor_bytes: u64,
    /// The memory that covers a growing function until the store has spilled.
    pub reserve_bytes: u64,
}

impl Allowance {
    pub(crate) fn threads(&self, cores: u32) -> usize {
        let by_default = || (cores / 2).clamp(1, MAX_DEFAULT_THREADS) as usize;
        self.threads.map_or_else(by_default, usize::from)
    }

    pub(crate) fn divide(&self) -> Result<(Capacity, Budget), Error> {
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        let system = rustix::system::sysinfo();
        let memory_bytes =
            self.memory_bytes.unwrap_or(system.totalram as u64 * u64::from(system.mem_unit));
        let (floor_bytes, reserve_bytes) =
            (self.store_floor_bytes.unwrap_or(memory_bytes / SHARE), memory_bytes / SHARE);
        let instance_bytes =
            (memory_bytes - reserve_bytes).checked_sub(floor_bytes).ok_or(Error::FloorTooHigh)?;
        let slots = self.slots.unwrap_or((cores * SLOTS_A_CORE).max(MIN_SLOTS));
        let capacity =
            Capacity { slots, cores, memory_bytes, quota_bytes: floor_bytes, gained_bytes: 0 };
        Ok((capacity, Budget { instance_bytes, floor_bytes, reserve_bytes }))
    }
}

/// Raises this thread's priority, so that it takes requests and answers peers while every instance
/// computes. It needs privileges, and keeps a priority that the operator has chosen.
#[allow(unsafe_code)]
pub(crate) fn raise_priority() {
    use rustix::process::{getpriority_process, setpriority_process};
    // SAFETY: it takes no pointer.
    let is_ordinary = unsafe { libc::sched_getscheduler(0) } == libc::SCHED_OTHER;
    if is_ordinary && getpriority_process(None) == Ok(0) && setpriority_process(None, NICE).is_ok()
    {
        // With this flag, no child inherits the priority.
        let policy = libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK;
        // SAFETY: the parameter outlives the call, which only reads it.
        unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 }) };
    }
}

/// Returns how many buffers the store may have: half of the open files.
pub(crate) fn max_buffers() -> usize {
    (levada_api::raise_open_files() / 2).min(MAX_BUFFERS) as usize
}
