//! A private containerd, a registry that holds a Python image, and a private PostgreSQL, for tests.
//! Internal to Levada.
//!
//! The first two need root and the Debian packages `containerd`, `runc`, `docker-registry`, `mmdebstrap`,
//! `iproute2`, `nftables` and `slirp4netns`.

mod containerd;
mod image;
mod network;
mod port;
mod postgres;
mod program;
mod registry;
mod traces;

pub use containerd::Containerd;
pub use port::Port;
pub use postgres::Postgres;

/// Says why a test does nothing. In CI, where every test must run, it panics instead.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "CI may not skip this test: {reason}");
    println!("skipped: {reason}");
}
