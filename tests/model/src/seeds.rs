//! Running a check for each of many seeds.

use std::ops::Range;
use std::panic::{RefUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

/// Returns the seeds to check: the one in `SEED`, the first `SEEDS` of the usual ones, or all of
/// those.
pub fn seeds(usual: Range<u64>) -> Range<u64> {
    match (number_in("SEED"), number_in("SEEDS")) {
        (Some(seed), _) => seed..seed + 1,
        (None, Some(count)) => usual.start..usual.end.min(usual.start.saturating_add(count)),
        (None, None) => usual,
    }
}

/// Returns true if `SEED` or `SEEDS` is set, so that the seeds may miss some rare cases.
pub fn has_few_seeds() -> bool {
    number_in("SEED").or(number_in("SEEDS")).is_some()
}

fn number_in(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a number")))
}

/// Runs the check for each seed on every core, and returns the results in any order. If one panics,
/// so does this, and names the seed.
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
