//! The memory that the probes and the agent share. Both sides compile this file.

use core::sync::atomic::AtomicU64;

pub const MAX_WATCHES: u32 = 4096;

/// What is known of one watched cgroup. All zeros means nothing yet.
#[repr(C)]
pub struct Slot {
    pub peak_pages: AtomicU64,
    pub latest_pages: AtomicU64,
    /// The least charge that raises a warning, or 0 for none.
    pub warn_pages: AtomicU64,
}

/// A warning in the ring: the id of the cgroup whose charge passed `warn_pages`.
pub type Record = u64;

/// Where the running kernel keeps the fields that the probes read, in bytes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Offsets {
    /// `task_struct.cgroups`
    pub task_cgroups: u64,
    /// `css_set.subsys[memory_cgrp_id]`
    pub set_memory: u64,
    /// `cgroup_subsys_state.cgroup`
    pub state_cgroup: u64,
    /// `mem_cgroup.memory.usage`, counted from `mem_cgroup.css`
    pub state_usage: u64,
    /// `cgroup.kn`
    pub cgroup_node: u64,
    /// `kernfs_node.id`
    pub node_id: u64,
}
