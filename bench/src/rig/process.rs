//! What `/proc` says of a process.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

pub struct Process(PathBuf);

impl Process {
    pub fn of(id: u32) -> Self {
        Self(format!("/proc/{id}").into())
    }

    pub fn child_of(parent: u32, subcommand: &str) -> Option<Self> {
        let mut all = fs::read_dir("/proc").ok()?.flatten().map(|entry| Self(entry.path()));
        all.find(|process| {
            let line = fs::read_to_string(process.0.join("cmdline")).unwrap_or_default();
            line.split('\0').nth(1) == Some(subcommand)
                && process.status("PPid:") == Some(parent.into())
        })
    }

    pub fn resident_mib(&self) -> Result<f64> {
        self.mebibytes("VmRSS:")
    }

    pub fn peak_mib(&self) -> Result<f64> {
        self.mebibytes("VmHWM:")
    }

    /// Adds up each process's own peak, so pages that they share count for each.
    pub fn peak_mib_with_descendants(&self) -> Result<f64> {
        self.with_descendants()?.iter().map(Self::peak_mib).sum()
    }

    /// The CPU time of the threads that it and its descendants have now.
    pub fn cpu_time_with_descendants(&self) -> Result<Duration> {
        let each = self.with_descendants()?.into_iter().map(|it| it.busy_nanoseconds());
        each.sum::<Result<_>>().map(Duration::from_nanos)
    }

    fn with_descendants(&self) -> Result<Vec<Self>> {
        let threads = fs::read_dir(self.0.join("task"))?.flatten();
        let children =
            threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
        let children = String::from_iter(children);
        let mut all = vec![Self(self.0.clone())];
        for child in children.split_whitespace().flat_map(str::parse).map(Self::of) {
            all.extend(child.with_descendants()?);
        }
        Ok(all)
    }

    /// Of one core, over that long.
    pub fn busy_percent(&self, time: Duration) -> Result<f64> {
        let (began, before) = (Instant::now(), self.busy_nanoseconds()?);
        std::thread::sleep(time);
        let busy = Duration::from_nanos(self.busy_nanoseconds()?.saturating_sub(before));
        Ok(100.0 * busy.div_duration_f64(began.elapsed()))
    }

    /// Finer than the ticks of `stat`, which miss a process that runs between them.
    fn busy_nanoseconds(&self) -> Result<u64> {
        let of_thread = |thread: fs::DirEntry| {
            let figures = fs::read_to_string(thread.path().join("schedstat")).ok()?;
            figures.split(' ').next()?.parse::<u64>().ok()
        };
        let threads = fs::read_dir(self.0.join("task"))?.flatten();
        threads.filter_map(of_thread).reduce(|a, b| a + b).context("there is no schedstat")
    }

    fn mebibytes(&self, label: &str) -> Result<f64> {
        Ok(self.status(label).context("the process has ended")? as f64 / 1024.0)
    }

    fn status(&self, label: &str) -> Option<u64> {
        let status = fs::read_to_string(self.0.join("status")).ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix(label))?;
        line.split_whitespace().next()?.parse().ok()
    }
}
