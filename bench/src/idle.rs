//! What the agent costs while it waits: its own process, without its instances.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};

use crate::levada::Levada;
use crate::load::Load;
use crate::report::{Figure, Report, Row, Target};
use crate::workload::CHAIN10;

const SECONDS: u32 = 10;
const TARGET_MIB: f64 = 40.0;
const TARGET_PERCENT: f64 = 1.0;
/// The kernel's `USER_HZ`, which does not depend on how it was configured.
const TICKS_PER_SECOND: f64 = 100.0;

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    eprintln!("idle: watching the agent for {SECONDS} s");
    let (rss_mib, cpu_percent) = levada.with_dev(&[CHAIN10.workflow], |dev| {
        Load::connect(dev, CHAIN10)?.drive(Duration::ZERO, 1)?;
        watch(&find_agent(dev.id())?)
    })?;
    for (name, unit, value, limit) in [
        ("idle (memory)", "MiB", rss_mib, TARGET_MIB),
        ("idle (CPU)", "% of a core", cpu_percent, TARGET_PERCENT),
    ] {
        report.push(Row {
            name: name.into(),
            unit,
            levada: Some(Figure::plain(value)),
            peer: None,
            target: Some(Target::Under(limit)),
        });
    }
    Ok(())
}

/// The highest resident size seen, in MiB, and the percentage of a core used.
fn watch(process: &Path) -> Result<(f64, f64)> {
    let ticks = || cpu_ticks(&fs::read_to_string(process.join("stat"))?).context("no CPU times");
    let (began, ticks_before) = (Instant::now(), ticks()?);
    let mut peak_kib = 0;
    for _ in 0..SECONDS {
        thread::sleep(Duration::from_secs(1));
        peak_kib = peak_kib.max(status_field(process, "VmRSS:").context("the agent has ended")?);
    }
    let busy_s = (ticks()? - ticks_before) as f64 / TICKS_PER_SECOND;
    Ok((peak_kib as f64 / 1024.0, 100.0 * busy_s / began.elapsed().as_secs_f64()))
}

/// The agent's folder in `/proc`.
pub fn find_agent(dev: u32) -> Result<PathBuf> {
    let is_agent = |process: &Path| {
        fs::read(process.join("cmdline"))
            .is_ok_and(|line| line.split(|&byte| byte == 0).nth(1) == Some(b"local-agent"))
    };
    fs::read_dir("/proc")?
        .filter_map(|entry| Some(entry.ok()?.path()))
        .find(|process| status_field(process, "PPid:") == Some(dev.into()) && is_agent(process))
        .context("`levada dev` has no `local-agent` child")
}

pub fn status_field(process: &Path, label: &str) -> Option<u64> {
    let status = fs::read_to_string(process.join("status")).ok()?;
    status
        .lines()
        .find_map(|line| line.strip_prefix(label))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

/// User and system time of all threads. The name before them may hold spaces and brackets.
fn cpu_ticks(stat: &str) -> Option<u64> {
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(11);
    let mut next = || fields.next()?.parse::<u64>().ok();
    Some(next()? + next()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_time_is_found_after_an_awkward_name() {
        let stat = "7 (a) b) S 1 7 7 0 -1 4194304 100 0 0 0 30 12 500 600 20 0 1 0";
        assert_eq!(cpu_ticks(stat), Some(42));
    }
}
