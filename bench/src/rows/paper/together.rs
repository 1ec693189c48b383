//! The paper's four workflows on one cluster at once, beside each alone.

use std::thread;
use std::time::Instant;

use anyhow::Result;

use super::subject::Subject;
use super::{Lab, settle};
use crate::effort::{pick, seconds};
use crate::report::Report;
use crate::samples::Figure;

pub fn measure(lab: &Lab, report: &mut Report) -> Result<()> {
    let critical_seconds = pick(0.5, 0.02);
    let subjects = [
        Subject::word_count(lab)?,
        Subject::video()?,
        Subject::stand_ins(lab, "faasflow/cycles", critical_seconds, 0.01)?,
        Subject::stand_ins(lab, "faasflow/genome", critical_seconds, 0.1)?,
    ];
    let cluster = lab.cluster()?;
    settle(&cluster, &subjects)?;
    let keep_running = |subject: &Subject| -> Result<Vec<f64>> {
        let (began, mut times) = (Instant::now(), Vec::new());
        while began.elapsed() < seconds(4.0) {
            times.push(subject.run_ms(cluster.api())?);
        }
        Ok(times)
    };
    let (mut alone, mut together) = ([const { Vec::new() }; 4], [const { Vec::new() }; 4]);
    for _ in 0..pick(2, 1) {
        for (subject, times) in subjects.iter().zip(&mut alone) {
            times.extend(subject.take_turns([&cluster], pick(5, 1))?.concat());
        }
        let all = thread::scope(|scope| {
            let clients = subjects.each_ref().map(|subject| scope.spawn(|| keep_running(subject)));
            clients.map(|client| client.join().expect("a client does not panic"))
        });
        for (more, times) in all.into_iter().zip(&mut together) {
            times.extend(more?);
        }
    }
    for ((subject, together), alone) in subjects.iter().zip(together).zip(alone) {
        report
            .row(&subject.name, "ms", Figure::of_runs(&together))
            .beside("alone", Figure::of_runs(&alone));
    }
    report.note(
        "Each has one run in flight. The stand-ins sleep for half a second on their critical path.",
    );
    Ok(())
}
