//! A small change to a workflow, such as an author makes between a failure and its redrive.

use fastrand::Rng;

use crate::{Kind, Step, Term};

/// Gives a call other arguments, or puts a new call before a step. Returns that step's id.
pub(crate) fn edit(steps: &mut Vec<Step>, rng: &mut Rng) -> String {
    // A `finally` must go on beginning with its cleanup.
    let index = rng.usize(usize::from(steps[0].id.ends_with("_cleanup"))..steps.len());
    let Step { id, kind } = &mut steps[index];
    let id = id.clone();
    match kind {
        Kind::Call { salt, .. } | Kind::Child { salt, .. } if rng.bool() => *salt += 1,
        _ => match rng.choice(sequences(kind)).filter(|_| rng.u32(..4) > 0) {
            Some(inner) => return edit(inner, rng),
            None => {
                let kind = Kind::Call { function: "digest", salt: 1, data: Term::Number(1) };
                steps.insert(index, Step { id: format!("{id}_added"), kind });
            }
        },
    }
    id
}

fn sequences(kind: &mut Kind) -> Vec<&mut Vec<Step>> {
    match kind {
        Kind::Steps(steps) | Kind::Loop { steps, .. } | Kind::Foreach { steps, .. } => vec![steps],
        Kind::Try { steps, catch, finally } => {
            [steps].into_iter().chain(catch).chain(finally).collect()
        }
        Kind::Switch(cases) => cases.iter_mut().map(|(_, steps)| steps).collect(),
        Kind::Parallel(branches) => {
            branches.iter_mut().flat_map(|branch| sequences(&mut branch.step.kind)).collect()
        }
        _ => Vec::new(),
    }
}
