//! The floor under a hop: a Unix socket round trip between two processes that do nothing else.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::report::{Figure, Report, Row};
use crate::samples::percentile;
use crate::workload::CHAIN10_STEPS;

/// Makes this program the far end of the socket that is its stdin.
pub const ECHO_FLAG: &str = "--echo";
const MESSAGE_BYTES: usize = 64;
const WARM_UP_TRIPS: usize = 1_000;
const DURATION: Duration = Duration::from_secs(1);

pub fn measure(chain10_ms: Option<f64>, report: &mut Report) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let near = cores.next().context("no core is allowed")?;
    let hop_us = chain10_ms.map(|run_ms| run_ms * 1e3 / CHAIN10_STEPS as f64);

    for (placement, far) in [("one core", Some(near)), ("two cores", cores.next())] {
        let Some(far) = far else {
            report.note("The floor across two cores was skipped: there is only one.");
            continue;
        };
        // On a thread of its own, so that later children do not inherit the pinning.
        let trip_us = thread::spawn(move || round_trip_us(near, far))
            .join()
            .map_err(|_| anyhow!("the floor's thread panicked"))?
            .with_context(|| format!("floor, {placement}"))?;
        report.push(Row {
            name: format!("floor ({placement})"),
            unit: "µs",
            levada: hop_us.map(Figure::plain),
            peer: Some(Figure::plain(trip_us)),
            target: None,
        });
    }
    report.note("Floor: one hop of chain10, against a bare Unix socket round trip as its peer.");
    Ok(())
}

pub fn echo() -> Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut message = [0; MESSAGE_BYTES];
    while socket.read_exact(&mut message).is_ok() {
        socket.write_all(&message)?;
    }
    Ok(())
}

fn round_trip_us(near: usize, far: usize) -> Result<f64> {
    let (mut socket, far_end) = UnixStream::pair()?;
    // The child inherits the core that this thread has when it spawns.
    pin(far)?;
    let mut echo =
        Command::new(env::current_exe()?).arg(ECHO_FLAG).stdin(OwnedFd::from(far_end)).spawn()?;
    pin(near)?;

    let mut message = [0; MESSAGE_BYTES];
    let mut trips_us = Vec::new();
    let began = Instant::now();
    while trips_us.len() <= WARM_UP_TRIPS || began.elapsed() < DURATION {
        let sent = Instant::now();
        socket.write_all(&message)?;
        socket.read_exact(&mut message)?;
        trips_us.push(sent.elapsed().as_secs_f64() * 1e6);
    }
    drop(socket);
    echo.wait()?;
    Ok(percentile(&mut trips_us[WARM_UP_TRIPS..], 50))
}

fn pin(core: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).with_context(|| format!("could not pin to core {core}"))
}
