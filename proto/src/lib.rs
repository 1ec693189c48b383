//! What crosses a wire or a disk: ids, values, plans and messages. It does no I/O itself.
//!
//! This crate is internal to Levada and promises no stable API.

pub mod audit;
pub mod cluster;
pub mod control;
mod durability;
mod failure;
mod ids;
pub mod limits;
mod lineage;
mod offer;
pub mod offload;
mod pattern;
pub mod peer;
mod plan;
mod run_id;
mod token;
pub mod value;

pub use durability::Durability;
pub use failure::{Failure, FailureKind};
pub use ids::{Epoch, NodeId, OpId, PlanId, Scope, ShardId, TermId};
pub use lineage::{Mark, Span};
pub use offer::{Needs, Offer, OfferedDevices};
pub use pattern::Pattern;
pub use plan::{EdgeVerdict, Explanation, Group, Plan, SharedPlan, Strategy};
pub use run_id::RunId;
pub use token::{Role, Token};
pub use value::{Blob, Value};
