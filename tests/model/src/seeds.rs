//! Running a check for each of many seeds.

use std::ops::Range;
use std::panic::{RefUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

/// These, or the one in `SEED`.
pub fn seeds(usual: Range<u64>) -> Range<u64> {
    let only =
        std::env::var("SEED").ok().map(|seed| seed.parse::<u64>().expect("SEED is a number"));
    only.map_or(usual, |seed| seed..seed + 1)
}

/// Uses every core, so the results come in any order. Panics with a seed whose check did.
pub fn check_seeds<T: Send>(
    seeds: Range<u64>,
    check: impl Fn(u64) -> T + Sync + RefUnwindSafe,
) -> Vec<T> {
    let next = AtomicU64::new(seeds.start);
    let share = || -> Result<Vec<T>, u64> {
        std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|seed| *seed < seeds.end)
            .map(|seed| catch_unwind(|| check(seed)).map_err(|_| seed))
            .collect::<Result<_, _>>()
            .inspect_err(|_| next.store(seeds.end, Relaxed))
    };
    thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(share)).collect();
        let shares = threads.into_iter().map(|thread| thread.join().expect("it catches panics"));
        shares
            .flat_map(|share| share.unwrap_or_else(|seed| panic!("repeat this with SEED={seed}")))
            .collect()
    })
}
