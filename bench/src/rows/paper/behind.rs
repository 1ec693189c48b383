//! What the default durability costs jobs with real data, whose values it writes behind the run.

use anyhow::Result;

use super::Lab;
use super::subject::Subject;
use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::{Cluster, Levada};
use crate::rows::{OTHER_BUILD, pairs};

const PORTS: [u16; 2] = [7401, 7402];

/// Beside the other build's default durability if there is one, and else beside `durability: none`.
pub fn measure(lab: &Lab, other: Option<&Levada>, report: &mut Report) -> Result<()> {
    // Neither controller measures, so both keep the same plans.
    let ours = Cluster::start(lab.levada, &lab.network, PORTS[0], false)?;
    let theirs = Cluster::start(other.unwrap_or(lab.levada), &lab.network, PORTS[1], false)?;
    for subject in [Subject::word_count(lab)?, Subject::video()?] {
        let durable = subject.by_default()?;
        ours.deploy(durable.path())?;
        theirs.deploy(if other.is_some() { durable.path() } else { subject.folder.path() })?;
        subject.take_turns([&ours, &theirs], pick(5, 1))?;
        let run_ms = |is_ours| subject.run_ms(if is_ours { ours.api() } else { theirs.api() });
        let [with, beside] = pairs::with_and_without(pick(41, 1), run_ms)?;
        let row = report.row(&subject.name, "ms", with);
        match other {
            Some(_) => row.beside(OTHER_BUILD, beside).target(Target::RatioAtMost(1.1)),
            None => _ = row.beside("durability none", beside),
        }
    }
    report.note("Two clusters with the same plans take turns. The spread holds half of the pairs.");
    Ok(())
}
