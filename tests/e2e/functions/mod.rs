//! What functions can be written in, and what they are given.

mod exec;
mod forks;
mod inheritance;
mod lambda;
mod native;
mod packages;
mod quick;
mod rate;
mod secrets;
