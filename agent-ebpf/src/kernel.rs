//! Reading the kernel's own structures, at the offsets that the agent found in its BTF.

use aya_ebpf::helpers::bpf_probe_read_kernel;

use crate::layout::Offsets;

#[unsafe(no_mangle)]
static OFFSETS: Offsets = Offsets {
    task_cgroups: 0,
    set_memory: 0,
    state_cgroup: 0,
    state_usage: 0,
    cgroup_node: 0,
    node_id: 0,
};

/// The address of a memory cgroup's `cgroup_subsys_state`.
#[derive(Clone, Copy)]
pub struct MemoryCgroup(u64);

impl MemoryCgroup {
    #[inline(always)]
    pub fn of_task(task: u64) -> Option<Self> {
        let set = field(task, &OFFSETS.task_cgroups)?;
        field(set, &OFFSETS.set_memory).map(Self)
    }

    /// The inode of its folder. `bpf_get_current_cgroup_id` would know only of v2.
    #[inline(always)]
    pub fn id(self) -> Option<u64> {
        let cgroup = field(self.0, &OFFSETS.state_cgroup)?;
        let node = field(cgroup, &OFFSETS.cgroup_node)?;
        field(node, &OFFSETS.node_id)
    }

    #[inline(always)]
    pub fn charge_pages(self) -> Option<u64> {
        field(self.0, &OFFSETS.state_usage)
    }
}

#[inline(always)]
fn field(base: u64, offset: &u64) -> Option<u64> {
    // SAFETY: a reference is valid to read. Volatile, because the loader replaces the zeros.
    let offset = unsafe { core::ptr::read_volatile(offset) };
    // SAFETY: the helper fails on a bad address, and any eight bytes are a `u64`.
    unsafe { bpf_probe_read_kernel(base.wrapping_add(offset) as *const u64) }.ok()
}
