//! The time that word count spends moving data: by default, and with its values sent through S3.

use anyhow::Result;

use super::words;
use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::{Dev, Levada, Machine, S3, free_address};
use crate::samples::Figure;

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let Some(s3) = S3::start(&Machine::HOST, free_address()?)? else {
        report.note(S3::MISSING);
        return Ok(());
    };
    let through_s3 = s3.as_only_store_of(levada);
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..pick(3, 1) {
        let sides = [(levada, false), (&through_s3, false), (levada, true)];
        for ((levada, is_hollow), times) in sides.into_iter().zip(&mut times) {
            let measure = |dev: &Dev| words::measure(&dev.api, pick(10, 1), is_hollow);
            times.push(levada.with_dev(&[words::WORKFLOW], measure)?.between_ms);
        }
    }
    let [ours, s3, hollow] = times.map(Figure::of);
    report.row("time outside functions", "ms", ours).beside("S3 only", s3);
    let row = report.row("less that of a run that passes no data", "ms", ours.value - hollow.value);
    row.beside("S3 only", s3.value - hollow.value).target(Target::RatioAtMost(0.05));
    Ok(())
}
