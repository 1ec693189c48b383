//! How daemons reach each other: QUIC with mutual TLS, and messages as frames on its streams.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

pub mod leader;
pub mod link;
pub mod tls;
pub mod token;
pub mod wire;
