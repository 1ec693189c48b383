//! What the rows measure with: servers, clients and networks.

mod api;
mod child;
mod cluster;
mod folders;
pub mod http;
mod levada;
mod load;
mod network;
pub mod peers;
mod process;
mod s3;

pub use api::Api;
pub use child::Child;
pub use cluster::{Cluster, Daemon};
pub use folders::{Variant, folder, scratch_on_disk};
pub use levada::{Dev, Levada, free_address};
pub use load::{Load, measure};
pub use network::{Machine, Network};
pub use process::Process;
pub use s3::S3;
