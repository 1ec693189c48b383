//! `cargo xtask sim [COUNT [FIRST]]`: simulates that many seeds, from that one on.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let number = |index, usual: u64| std::env::args().nth(index).map_or(Ok(usual), |it| it.parse());
    let (Ok(count), Ok(first)) = (number(1, 100_000), number(2, 0)) else {
        eprintln!("usage: cargo xtask sim [COUNT [FIRST]]");
        return ExitCode::from(2);
    };
    let seeds = levada_model::seeds(first..first.saturating_add(count));
    let counters = levada_sim::run(seeds.clone());
    println!("{} seeds passed, with", seeds.count());
    counters.iter().for_each(|(what, count)| println!("{count:>12} {what}"));
    ExitCode::SUCCESS
}
