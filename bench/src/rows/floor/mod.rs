//! What the machine takes to do the least that each job needs, with no Levada.

mod quic;
mod tls;

use std::hint::black_box;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Instant;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
pub use quic::quic_trip_us;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
pub use tls::tls_ms;

use crate::effort::{pick, seconds};
use crate::report::Report;
use crate::rig::{Levada, scratch_on_disk};
use crate::samples::{Figure, percentile};

const MESSAGE_BYTES: usize = 64;
pub const BULK_BYTES: usize = 64 << 20;

#[derive(Clone, Copy)]
pub enum Cores {
    One,
    Two,
}

type Floor = (&'static str, &'static str, fn() -> Result<f64>);

pub fn measure(_: &Levada, report: &mut Report) -> Result<()> {
    let floors: [Floor; 7] = [
        ("Unix socket round trip, one core", "µs", || socket_trip_us(Cores::One)),
        ("Unix socket round trip, two cores", "µs", || socket_trip_us(Cores::Two)),
        ("QUIC round trip, two cores", "µs", quic_trip_us),
        ("memcpy of 64 MiB", "ms", copy_ms),
        ("loopback TCP, 64 MiB", "ms", tcp_ms),
        ("loopback TLS, 64 MiB", "ms", tls_ms),
        ("write and sync", "ms", sync_ms),
    ];
    for (name, unit, measure) in floors {
        let rounds = (0..pick(5, 1)).map(|_| measure()).collect::<Result<Vec<_>>>();
        report.row(name, unit, Figure::of(rounds.context(name)?));
    }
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

/// Between two processes that do nothing else.
pub fn socket_trip_us(cores: Cores) -> Result<f64> {
    let (mut socket, far_end) = UnixStream::pair()?;
    let mut echo = Command::new(env::current_exe()?);
    echo.arg("--echo").stdin(OwnedFd::from(far_end));
    // A child inherits the core that its thread has.
    let mut echo = on_core(cores as usize, move || Ok(echo.spawn()?))?;
    let trip_ms = on_core(0, move || {
        let mut message = [0; MESSAGE_BYTES];
        median_ms(|| socket.write_all(&message).and_then(|()| socket.read_exact(&mut message)))
    });
    echo.wait()?;
    Ok(trip_ms? * 1e3)
}

fn copy_ms() -> Result<f64> {
    let (from, mut to) = (vec![1u8; BULK_BYTES], vec![2u8; BULK_BYTES]);
    median_ms(|| {
        black_box(&mut to).copy_from_slice(black_box(&from));
        Ok(())
    })
}

pub fn tcp_ms() -> Result<f64> {
    bulk_ms(|near, far| (near, far))
}

/// From one thread's memory into another's, through what `wrap` makes of a connection's two ends.
fn bulk_ms<N: Read + Write, F: Read + Write + Send + 'static>(
    wrap: impl FnOnce(TcpStream, TcpStream) -> (N, F),
) -> Result<f64> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let (near, (far, _)) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
    [&near, &far].into_iter().try_for_each(|end| end.set_nodelay(true))?;
    let (mut near, mut far) = wrap(near, far);
    let sender = thread::spawn(move || {
        let data = vec![1; BULK_BYTES];
        while far.read_exact(&mut [0]).and_then(|()| far.write_all(&data)).is_ok() {}
    });
    let mut data = vec![0; BULK_BYTES];
    let time_ms = median_ms(|| near.write_all(&[0]).and_then(|()| near.read_exact(&mut data)));
    drop(near);
    ensure!(sender.join().is_ok() && data[BULK_BYTES - 1] == 1, "the bytes did not come");
    time_ms
}

/// The cheapest kind: over blocks that are there already.
pub fn sync_ms() -> Result<f64> {
    const RECORD: [u8; 400] = [1; 400];
    let scratch = scratch_on_disk()?;
    let file = tempfile::tempfile_in(scratch.path())?;
    file.write_all_at(&vec![0; 1 << 20], 0)?;
    file.sync_all()?;
    let mut offsets = (0..1_000_000).step_by(RECORD.len()).cycle();
    median_ms(|| {
        file.write_all_at(&RECORD, offsets.next().unwrap_or(0)).and_then(|()| file.sync_data())
    })
}

fn median_ms(mut work: impl FnMut() -> io::Result<()>) -> Result<f64> {
    let (opened, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || opened.elapsed() < seconds(0.3) {
        let began = Instant::now();
        work()?;
        times.push(began.elapsed().as_secs_f64() * 1e3);
    }
    Ok(percentile(&mut times, 50))
}

/// On a thread of its own, so that later children do not inherit the pinning.
fn on_core<T: Send>(nth: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let (allowed, mut only) = (sched_getaffinity(None)?, CpuSet::new());
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    only.set(cores.cycle().nth(nth).context("no core is allowed")?);
    let pinned = || sched_setaffinity(None, &only).map_err(Into::into).and_then(|()| work());
    thread::scope(|scope| scope.spawn(pinned).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
