//! What a controller is doing now.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::parts::Parts;

#[derive(Clone)]
pub(super) enum Role {
    Leader(Arc<Parts>),
    /// Another controller leads, at this address.
    Standby(SocketAddr),
    /// No controller is known to lead, and one soon will.
    Electing,
    /// The database is away, for this reason, so none can.
    CutOff(String),
}
