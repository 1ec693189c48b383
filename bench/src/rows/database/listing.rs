//! Listing and filtering in a database with a million runs, beside one with a thousand.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use levada_rig::Postgres;

use crate::effort::pick;
use crate::report::Report;
use crate::rig::{Api, Cluster, Levada, folder};
use crate::samples::Figure;

const FEW: u64 = 1000;
/// Each query, with the number of runs that it must find.
const QUERIES: [(&str, usize); 4] =
    [("limit=50", 50), ("workflow=w7", 50), ("status=failed", 0), ("key=key-500", 1)];

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let Some(postgres) = super::postgres(report) else { return Ok(()) };
    let cluster = Cluster::with_database(levada, &postgres.url(), 1)?;
    cluster.deploy(folder("start"))?;
    let api = cluster.api();
    api.connect()?.exchange(&api.invocation("start", r#"{"x": 1}"#))?;
    let time_all = || QUERIES.iter().map(|query| time(api, *query)).collect::<Result<Vec<_>>>();

    copy_run(&postgres, 1, FEW);
    let few = time_all()?;
    copy_run(&postgres, FEW + 1, pick(1_000_000, 10_000));
    for (((query, _), many), few) in QUERIES.into_iter().zip(time_all()?).zip(few) {
        report.row(query, "ms", many).beside("a thousand runs", few);
    }
    Ok(())
}

/// Copies the one real run's row for each of these numbers, with a key and one of 20 workflows.
fn copy_run(postgres: &Postgres, first: u64, last: u64) {
    postgres.query(&format!(
        "insert into levada.runs
            (id, workflow, version, status, redrives, key, created_at, ended_at, is_key_only, bytes, head)
         select overlay(id placing int8send(n + 1) from 11), 'w' || n % 20, version, status, 0,
            'key-' || n, created_at + n, ended_at, false, bytes, head
         from levada.runs, generate_series({first}::bigint, {last}) n where workflow = 'start'"
    ));
    postgres.query("checkpoint");
}

fn time(api: &Api, (query, count): (&str, usize)) -> Result<Figure> {
    let once = |_| {
        let began = Instant::now();
        let page = api.json(&format!("/v1/runs?{query}"))?;
        let taken = began.elapsed();
        let found = page["runs"].as_array().context("no runs came")?.len();
        ensure!(found == count, "{query} found {found} runs, not {count}");
        Ok(taken.as_secs_f64() * 1e3)
    };
    Ok(Figure::of((0..pick(21, 3)).map(once).collect::<Result<Vec<_>>>()?))
}
