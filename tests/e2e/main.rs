//! The `levada` binary, used as people use it.

mod cleanup;
mod cluster;
mod commands;
mod database;
mod docs;
mod examples;
mod failures;
mod functions;
mod guards;
mod harness;
mod http;
mod import;
mod memory;
mod python;
mod recipes;
mod room;
mod runs;
mod scaling;
mod threads;
mod tiers;
mod upgrade;
mod values;
mod watching;
