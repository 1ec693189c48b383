//! The steps that set a run's length. The engine notes which end let each step begin, so the path
//! does not depend on the nodes' clocks.

use levada_proto::Mark;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Outcome, Step};

/// Returns the `Step::execution` of each step on the path.
///
/// A run's length is the sum of its redrives', so the path has one part for each. They are found
/// separately, because a redrive may be on another version, where a mark names another step.
pub fn critical_path<'a>(steps: impl Iterator<Item = &'a Step<'a>>) -> FxHashSet<(u32, Mark)> {
    let mut by_redrive: FxHashMap<u32, Vec<&Step>> = FxHashMap::default();
    steps.for_each(|step| by_redrive.entry(step.redrive).or_default().push(step));
    let parts = by_redrive.into_iter().map(|(redrive, steps)| (redrive, path_of_one(&steps)));
    parts.flat_map(|(redrive, path)| path.into_iter().map(move |mark| (redrive, mark))).collect()
}

/// Returns the marks of the step that ended last, and of each that held the next one up.
fn path_of_one(steps: &[&Step]) -> FxHashSet<Mark> {
    let mut latest: FxHashMap<Mark, &Step> = FxHashMap::default();
    for &step in steps {
        let known = latest.entry(step.mark).or_insert(step);
        if step.queued_at > known.queued_at {
            *known = step;
        }
    }
    let followed: FxHashSet<Mark> = steps.iter().map(|step| step.after).collect();
    let ends = || latest.values().filter(|step| !followed.contains(&step.mark));
    // A failure cancels its siblings, which then end after it.
    let has_failed = ends().any(|step| matches!(step.outcome, Outcome::Failed(_)));
    let last = ends()
        .filter(|step| !(has_failed && matches!(step.outcome, Outcome::Cancelled)))
        .max_by_key(|step| (step.ended_at(), std::cmp::Reverse(step.queued_at)));
    let (mut path, mut next) = (FxHashSet::default(), last);
    while let Some(step) = next.filter(|step| path.insert(step.mark)) {
        next = latest.get(&step.after);
    }
    path
}
