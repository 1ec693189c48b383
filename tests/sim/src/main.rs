//! `cargo xtask sim [COUNT]`: that many seeds, on every core.

use std::process::ExitCode;

use levada_sim::Tally;

fn main() -> ExitCode {
    let Ok(count) = std::env::args().nth(1).map_or(Ok(100_000), |count| count.parse()) else {
        eprintln!("usage: cargo xtask sim [COUNT]");
        return ExitCode::from(2);
    };
    let (seeds, cores) =
        (levada_sim::seeds(0..count), std::thread::available_parallelism().map_or(1, usize::from));
    let share = |core| {
        let seeds = seeds.clone().skip(core).step_by(cores);
        std::thread::spawn(|| levada_sim::run(seeds))
    };
    let mut tally = Tally::new();
    for thread in Vec::from_iter((0..cores).map(share)) {
        match thread.join().expect("it catches panics") {
            Ok(met) => {
                met.into_iter().for_each(|(what, count)| *tally.entry(what).or_default() += count)
            }
            Err(seed) => {
                eprintln!("failed; repeat it with SEED={seed}");
                return ExitCode::FAILURE;
            }
        }
    }
    println!("{} seeds passed, with", seeds.count());
    tally.iter().for_each(|(what, count)| println!("{count:>12} {what}"));
    ExitCode::SUCCESS
}
