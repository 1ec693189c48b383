//! Levada with `--database` beside DBOS, taking turns on one PostgreSQL server.

use std::time::Duration;

use anyhow::{Context, Result};
use levada_rig::Postgres;

use crate::effort::pick;
use crate::report::Report;
use crate::report::Target::{RatioAtLeast, RatioAtMost};
use crate::rig::peers::Peer;
use crate::rig::{self, Cluster, Levada, Load, Variant, free_address};
use crate::samples::{Figure, Summary};
use crate::workload::{CHAIN10, THROUGHPUT, Workload};

/// Each durability, with how many times faster than DBOS `chain10` and `throughput` should be.
const MODES: [(&str, [f64; 2]); 2] = [("step", [3.0, 10.0]), ("run", [10.0, 30.0])];
const WORKLOADS: [(&str, Workload); 2] = [("chain10", CHAIN10), ("throughput", THROUGHPUT)];

/// Levada's rounds of one workload under one durability.
#[derive(Default)]
struct Rounds {
    times: Vec<Summary>,
    statements: Vec<f64>,
}

pub fn measure(levada: &Levada, has_peers: bool, report: &mut Report) -> Result<()> {
    for has_standby in [false, true] {
        let Some(primary) = super::postgres(report) else { return Ok(()) };
        let standby_address = free_address()?;
        let standby = has_standby.then(|| primary.start_standby(standby_address));
        if standby.is_some() {
            primary.wait_for_standbys();
        }
        contest(levada, &primary, has_standby, has_peers, report)?;
    }
    Ok(())
}

fn contest(
    levada: &Levada,
    postgres: &Postgres,
    has_standby: bool,
    has_peers: bool,
    report: &mut Report,
) -> Result<()> {
    let cluster = Cluster::with_database(levada, &postgres.url(), 1)?;
    for (mode, _) in MODES {
        cluster.deploy(Variant::with_durability(CHAIN10.workflow, mode, mode)?.path())?;
    }
    for (index, (name, workload)) in WORKLOADS.into_iter().enumerate() {
        let (mut ours, mut theirs) = (<[Rounds; 2]>::default(), Vec::new());
        for _ in 0..pick(3, 1) {
            for ((mode, _), rounds) in MODES.into_iter().zip(&mut ours) {
                rounds.times.push(rig::measure(cluster.api(), workload.of(mode))?);
                rounds.statements.push(statements_a_run(&cluster, workload.of(mode))?);
            }
            if has_peers {
                let env = [("DATABASE_URL", postgres.socket_url())];
                theirs.extend(Peer::Dbos.measure_with(name, &env).context("DBOS")?);
            }
        }
        let is_rate = workload.in_flight > 1;
        let figure = if is_rate { Figure::rate } else { Figure::latency };
        for ((mode, times), rounds) in MODES.into_iter().zip(ours) {
            let standby = if has_standby { ", with a standby" } else { "" };
            let title = format!("{name}, durability {mode}{standby}");
            let row =
                report.row(&title, if is_rate { "runs/s" } else { "ms" }, figure(&rounds.times));
            if !theirs.is_empty() {
                let target = if is_rate {
                    RatioAtLeast(times[index])
                } else {
                    RatioAtMost(1.0 / times[index])
                };
                row.beside(Peer::Dbos.name(), figure(&theirs))
                    .target((!has_standby).then_some(target));
            }
            report.row("  its statements", "a run", Figure::of(rounds.statements));
        }
    }
    Ok(())
}

fn statements_a_run(cluster: &Cluster, workload: Workload) -> Result<f64> {
    let sent = || cluster.api().metric("database_statements_total");
    let (mut load, before) = (Load::connect(cluster.api(), workload)?, sent()?);
    let runs = load.drive(Duration::ZERO, pick(300, 20))?.latencies_s.len();
    Ok((sent()? - before) / runs as f64)
}
