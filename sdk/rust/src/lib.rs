//! Write a Levada function in Rust: a program that calls [`serve`], named in
//! `levada.yaml` with `protocol: native`.
//!
//! ```no_run
//! use levada_sdk::{Bytes, Error};
//!
//! #[derive(serde::Deserialize)]
//! struct Arguments {
//!     text: Bytes,
//! }
//!
//! fn main() {
//!     levada_sdk::serve(|Arguments { text }, call| -> Result<Bytes, Error> {
//!         let mut shouted = call.buffer(text.len())?;
//!         shouted.copy_from_slice(&text);
//!         shouted.make_ascii_uppercase();
//!         Ok(shouted.into())
//!     })
//! }
//! ```

mod bytes;
mod channel;
mod error;
mod instance;
mod patience;
mod ring;
mod values;

pub use bytes::{Buffer, Bytes};
pub use error::Error;
pub use instance::{Call, Context, serve, serve_shared};
