//! `controller` and `agent`. Each option may also be in a TOML file.

pub mod agent;
pub mod controller;
mod options;
