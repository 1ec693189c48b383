//! Starts instances as processes or as containers. Internal to Levada: it has no stable interface.
//!
//! Either way an instance is a program in the workflow's folder, told where its socket is
//! by `LEVADA_SOCKET` and where it may write by `TMPDIR`.

mod containerd;
mod descriptors;
mod devices;
mod disk;
mod error;
mod exit;
mod launch;
mod leader;
mod network;
mod options;
mod process;
mod python;
mod read_only;
mod runtime;
mod sandbox;
mod signals;
mod stage;
mod streams;
mod template;

pub use descriptors::descriptors;
pub use devices::{Device, DeviceEdits};
pub use error::Error;
pub use exit::Exit;
pub use launch::{Launch, Program, Volume};
pub use network::{Namespace, Network, check_network_tools};
pub use options::{Kind, Options};
pub use python::{ask_python, find_on_path};
pub use runtime::{Runtime, process_cgroups, sweep};
pub use sandbox::Sandbox;
pub use signals::Signaller;
pub use streams::Pipes;
