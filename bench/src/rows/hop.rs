//! What one more step adds to a chain: the time of 110 steps less that of 10, by 100.

use anyhow::{Result, ensure};
use levada_rig::Containerd;

use super::floor::{Cores, quic_trip_us, socket_trip_us};
use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::{self, Levada, Variant};
use crate::samples::Figure;
use crate::workload::{Shape, Workload};

const SHORT: u64 = 10;
const LONG: u64 = 110;
/// A hop may take this many socket round trips, or `ALLOWED_US` if that is more.
const SOCKET_TRIPS: f64 = 1.5;
const ALLOWED_US: f64 = 20.0;

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let containerd = Containerd::start();
    let contained = containerd.as_ref().map(|containerd| levada.in_containers(containerd));
    let [mut processes, mut containers, mut agents, mut sockets, mut allowed] =
        [const { Vec::new() }; 5];
    for _ in 0..pick(5, 1) {
        processes.push(hop_us(levada, false)?);
        let local_us =
            *sockets.push_mut(ALLOWED_US.max(SOCKET_TRIPS * socket_trip_us(Cores::Two)?));
        containers.extend(contained.as_ref().map(|levada| hop_us(levada, false)).transpose()?);
        agents.push(hop_us(&levada.on_two_nodes(), true)?);
        allowed.push(local_us + quic_trip_us()?);
    }
    for (name, hops) in [("between processes", processes), ("between containers", containers)] {
        if !hops.is_empty() {
            let row = report.row(name, "µs", Figure::of(hops));
            row.beside("20 µs, or 1.5 socket round trips", Figure::of(sockets.clone()))
                .target(Target::RatioAtMost(1.0));
        }
    }
    let row = report.row("between agents", "µs", Figure::of(agents));
    row.beside("that and a QUIC round trip", Figure::of(allowed)).target(Target::RatioAtMost(1.0));
    Ok(())
}

fn hop_us(levada: &Levada, apart: bool) -> Result<f64> {
    let (short, long) =
        (Variant::chain("short", SHORT, apart)?, Variant::chain("long", LONG, apart)?);
    levada.with_dev(&[short.path(), long.path()], |dev| {
        let run = |name, steps| rig::measure(&dev.api, Workload::new(name, Shape::Chain { steps }));
        let more_ms = run("long", LONG)?.median_ms - run("short", SHORT)?.median_ms;
        let runs = dev.api.metric_with("runs_total", "workflow=\"long\"")?;
        let crosses = dev.api.metric("peer_messages_total")? >= runs * (LONG / 2) as f64;
        ensure!(crosses == apart, "the steps are not where they should be");
        Ok(more_ms * 1e3 / (LONG - SHORT) as f64)
    })
}
