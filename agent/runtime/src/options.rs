//! Which runtime an agent uses, and its settings.

use std::env;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Process,
    Containerd,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    pub kind: Kind,
    /// The name that marks this cluster's containers and cgroups for [`sweep`]; `[a-z0-9-]`.
    pub owner: String,
    pub containerd_address: PathBuf,
    pub default_image: String,
    /// The folder with a `hosts.toml` for each registry, as containerd has it.
    pub hosts_dir: PathBuf,
    /// The variables that processes do not inherit, besides `LEVADA_TOKEN` and `LEVADA_DATABASE`.
    pub hidden_variables: Vec<String>,
}

impl Options {
    /// Reads `CONTAINERD_ADDRESS`, `LEVADA_IMAGE` and `LEVADA_HOSTS_DIR`; all have defaults.
    pub fn from_env(kind: Kind, owner: String) -> Options {
        let read = |name, default: &str| {
            env::var(name).ok().filter(|value| !value.is_empty()).unwrap_or_else(|| default.into())
        };
        let address = read("CONTAINERD_ADDRESS", "/run/containerd/containerd.sock");
        Options {
            kind,
            owner,
            containerd_address: address.trim_start_matches("unix://").into(),
            default_image: read("LEVADA_IMAGE", "docker.io/library/python:3.13-slim"),
            hosts_dir: read("LEVADA_HOSTS_DIR", "/etc/containerd/certs.d").into(),
            hidden_variables: Vec::new(),
        }
    }
}
