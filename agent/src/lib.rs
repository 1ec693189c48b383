//! The agent: runs its share of each workflow on one node, and serves the HTTP API.
//!
//! A run comes in by `http` or `triggers`, and passes `admission` to its `home`. That gives it to one
//! of the `shards`, whose `driver` carries out its effects on instances and `peers`. `cluster` follows
//! the controller, `observe` keeps metrics and records, and `start` joins these parts up.
//!
//! Everything on a run's path happens on one thread until that is full, since waking another costs
//! as much as a hop.
//!
//! This crate is internal to Levada and promises no stable API.

mod admission;
mod audit;
mod cluster;
mod controller;
mod database;
pub mod doctor;
mod driver;
mod error;
mod home;
mod host;
mod http;
mod images;
mod journal;
mod observe;
mod options;
mod packs;
mod peers;
mod rates;
mod secrets;
mod shards;
mod start;
mod triggers;
mod version;
mod versions;

pub use cluster::Joining;
pub use error::Error;
pub use host::Allowance;
pub use levada_instance::sdk::unpack as unpack_sdk;
pub use levada_instance::{DeviceSettings, Equipment, VolumeSettings};
pub use observe::TraceSettings;
pub use options::{Mode, Options, RunSettings};
pub use start::run;
