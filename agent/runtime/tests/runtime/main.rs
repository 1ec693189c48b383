//! Real processes and a real containerd, with a stand-in for the SDK.

mod both;
mod cgroups;
mod containers;
mod fixture;
mod images;
mod kills;
mod memory;
mod outages;
mod rig;
mod staging;
