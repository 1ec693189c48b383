//! Follows the memory of cgroups with eBPF: their peaks, and early warnings. Internal to Levada.
//!
//! The kernel's side is `agent-ebpf`, which `cargo xtask probes` builds into `probes.bpf.o`.

mod btf;
mod error;
mod events;
#[path = "../../../agent-ebpf/src/layout.rs"]
mod layout;
mod load;
mod offsets;
mod program;
mod slots;
mod watch;

pub use error::Error;
pub use events::{Event, Events};
pub use watch::{Probes, Watch};
