//! Levada's own protocol, which `docs/instance-protocol.md` describes: frames on a Unix socket, and
//! for small calls a ring of slots in shared memory.

pub mod message;
pub mod ring;
pub mod session;
pub mod socket;
pub mod stream;
