//! `cargo xtask sim [COUNT]`: simulates that many seeds.

use std::process::ExitCode;

fn main() -> ExitCode {
    let Ok(count) = std::env::args().nth(1).map_or(Ok(100_000), |count| count.parse()) else {
        eprintln!("usage: cargo xtask sim [COUNT]");
        return ExitCode::from(2);
    };
    let seeds = levada_model::seeds(0..count);
    let counters = levada_sim::run(seeds.clone());
    println!("{} seeds passed, with", seeds.count());
    counters.iter().for_each(|(what, count)| println!("{count:>12} {what}"));
    ExitCode::SUCCESS
}
