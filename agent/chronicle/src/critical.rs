//! The steps that set a run's length. The engine notes which end let each step begin, so the path
//! does not depend on the nodes' clocks.

use levada_proto::Mark;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Outcome, Step};

/// The marks of the step that ended last, and of each that held the next one up.
pub fn critical_path<'a>(steps: impl Iterator<Item = &'a Step<'a>> + Clone) -> FxHashSet<Mark> {
    let mut latest: FxHashMap<Mark, &Step> = FxHashMap::default();
    for step in steps.clone() {
        let known = latest.entry(step.mark).or_insert(step);
        if step.queued_at > known.queued_at {
            *known = step;
        }
    }
    let followed: FxHashSet<Mark> = steps.map(|step| step.after).collect();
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
