//! Finding the fields that the probes read, which move with a kernel's version and options.

use crate::Error;
use crate::btf::Btf;
use crate::layout::Offsets;

// SAFETY: it is `repr(C)` and holds only `u64`s, so it has no padding and no invalid value.
#[expect(unsafe_code)]
unsafe impl aya::Pod for Offsets {}

impl Offsets {
    pub fn find(btf: &Btf) -> Result<Self, Error> {
        let field = |parent, name| {
            btf.field_offset(parent, name).ok_or_else(|| Error::Lacks(format!("{parent}.{name}")))
        };
        let memory = btf.enum_value("cgroup_subsys_id", "memory_cgrp_id");
        let memory = memory.ok_or_else(|| Error::Lacks("memory cgroups".into()))?;
        let usage = field("mem_cgroup", "memory")? + field("page_counter", "usage")?;
        Ok(Self {
            task_cgroups: field("task_struct", "cgroups")?,
            set_memory: field("css_set", "subsys")? + 8 * u64::from(memory),
            state_cgroup: field("cgroup_subsys_state", "cgroup")?,
            state_usage: usage.wrapping_sub(field("mem_cgroup", "css")?),
            cgroup_node: field("cgroup", "kn")?,
            node_id: field("kernfs_node", "id")?,
        })
    }
}
