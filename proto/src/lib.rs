//! What crosses a wire or a disk: ids, values, plans and messages.
//!
//! This crate is internal to Levada and promises no stable API.

pub mod control;
mod failure;
mod ids;
pub mod limits;
pub mod link;
pub mod peer;
mod plan;
mod token;
pub mod value;

pub use failure::{Failure, FailureKind};
pub use ids::{NodeId, OpId, PlanId, RunId, Scope};
pub use plan::{EdgeVerdict, Explanation, Group, Plan, Strategy};
pub use token::TokenHash;
pub use value::{Blob, Value};
