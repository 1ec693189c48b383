//! The runs' tables in PostgreSQL, as a home's `Database`. The work is done by the functions in
//! `database/schema`, so that each request is one statement.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod batch;
mod finding;
mod record;
mod runs;
mod slots;

pub use runs::Postgres;
