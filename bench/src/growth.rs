//! A `loop` and a `foreach` of 100,000 calls, beside ones of a tenth that size.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::http::{self, Connection};
use crate::idle::{find_agent, status_field};
use crate::levada::{Dev, Levada};
use crate::report::{Report, Row, Target};
use crate::samples::percentile;

const ROUNDS: usize = 3;

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    for workflow in ["loop", "foreach"] {
        eprintln!("growth: {workflow}");
        let both = |dev: &Dev| Ok([cost(dev, workflow, 10_000)?, cost(dev, workflow, 100_000)?]);
        let [(short_us, short_mib), (long_us, long_mib)] = levada.with_dev(&[workflow], both)?;
        let linear = Some(Target::RatioUnder(1.5));
        report.push(Row::plain(
            format!("growth ({workflow}, a call)"),
            "µs",
            long_us,
            Some(short_us),
            linear,
        ));
        report.push(Row::plain(
            format!("growth ({workflow}, memory)"),
            "MiB",
            long_mib,
            Some(short_mib),
            None,
        ));
    }
    report.note("`growth` has 100,000 calls in a run, and its peer 10,000.");
    Ok(())
}

/// Microseconds a call, and the agent's peak in MiB.
fn cost(dev: &Dev, workflow: &str, calls: u32) -> Result<(f64, f64)> {
    let path = format!("/v1/workflows/{workflow}/invoke");
    let request = http::post(dev.address(), &path, dev.token(), &calls.to_string());
    let time = |_| {
        let began = Instant::now();
        let output = Connection::open(dev.address())?.exchange(&request)?;
        ensure!(
            output == calls.to_string().as_bytes(),
            "wrong result: {}",
            String::from_utf8_lossy(&output)
        );
        Ok(began.elapsed().as_secs_f64() * 1e6 / f64::from(calls))
    };
    let median = percentile(&mut (0..ROUNDS).map(time).collect::<Result<Vec<_>>>()?, 50);
    Ok((median, status_field(&find_agent(dev.id())?, "VmHWM:").unwrap_or(0) as f64 / 1024.0))
}
