//! What controllers and agents share of PostgreSQL: the `settings` in a URL, the `client` that keeps
//! connections to the primary, the `schema`, and the tables that both use.
//!
//! Every statement is its own transaction, so a daemon that is frozen or cut off holds no lock.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod client;
mod connection;
pub mod packs;
mod schema;
mod settings;
mod tls;

pub use client::{Client, Purpose, sql_state};
pub use schema::migrate;
pub use settings::address_of;
pub use tokio_postgres::Row;
pub use tokio_postgres::types::ToSql;
