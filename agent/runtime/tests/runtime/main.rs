//! Real processes and a real containerd, with a stand-in for the SDK.

mod both;
mod containers;
mod images;
mod kills;
mod rig;
mod site;
mod staging;
