//! The runs' history in the database: what it needs, and deleting from it in small batches.

use std::collections::BTreeSet;
use std::io;

use levada_database::{Client, Purpose, ToSql};
use levada_proto::control::KeptRuns;
use levada_proto::{NodeId, RunId};

/// The most runs that one statement drops.
const BATCH: i64 = 500;
/// The least that a run counts for: its row and its entries in the indexes.
const FLOOR_BYTES: i64 = 2 << 10;

const EXPIRE: &str = "
    with dropped as (
        delete from levada.runs where id = any (array(
            select id from levada.runs
            where expires_at < (extract(epoch from now()) * 1e6)::bigint and term is null
            order by expires_at limit $1 for update skip locked
        )) returning id
    ), listed as (insert into levada.dropped_runs select id from dropped on conflict do nothing)
    select count(*) from dropped";

/// Drops a workflow's oldest runs of one status, but keeps their keys. It spares those of the last
/// minute, whose results may yet be fetched, and stops once it has freed `$5` bytes.
const EVICT: &str = "
    with oldest as (
        select id, key, created_at, greatest(bytes, $4) as bytes from levada.runs
        where workflow = $1 and status = $2 and not is_key_only and term is null
            and ended_at < (extract(epoch from now()) * 1e6)::bigint - 60000000
        order by created_at limit $3 for update skip locked
    ), chosen as (
        select * from (select *, sum(bytes) over (order by created_at, id) - bytes as earlier from oldest) summed
        where earlier < $5::bigint
    ), keyed as (
        update levada.runs set is_key_only = true where id in (select id from chosen where key is not null)
    ), others as (
        delete from levada.runs where id in (select id from chosen where key is null)
    ), listed as (insert into levada.dropped_runs select id from chosen on conflict do nothing)
    select coalesce(sum(bytes), 0)::bigint from chosen";

/// Statements that each delete a little of what nothing refers to any more, and count it.
const SWEEPS: [&str; 4] = [
    "with gone as (
        delete from levada.slots where ctid = any (array(
            select s.ctid from levada.dropped_runs d join levada.slots s on s.run = d.id limit 4000
        )) returning 1
    ) select count(*) from gone",
    "with gone as (
        delete from levada.dropped_runs where id = any (array(
            select id from levada.dropped_runs d where not exists (select from levada.slots where run = d.id) limit 4000
        )) returning 1
    ) select count(*) from gone",
    "with gone as (
        delete from levada.chunks where ctid = any (array(
            select c.ctid from levada.unused_values v join levada.chunks c on c.value = v.id limit 64
        )) returning 1
    ) select count(*) from gone",
    "with gone as (
        delete from levada.large_values where id = any (array(
            select id from levada.unused_values v where not exists (select from levada.chunks where value = v.id) limit 4000
        )) returning 1
    ) select count(*) from gone",
];

/// Statements for the small tables.
const TIDYING: [&str; 4] = [
    "update levada.terms t set is_empty = true
     where id in (select id from levada.vacant_terms) and id <> 0
        and not exists (select from levada.runs where term = t.id)",
    "delete from levada.terms where is_empty and ended_at < now() - interval '30 days'",
    "delete from levada.controllers where seen_at < now() - interval '1 day'",
    "delete from levada.rates where next_at < now() - interval '1 minute'",
];

async fn count(
    client: &Client,
    sql: &'static str,
    parameters: &[&(dyn ToSql + Sync)],
) -> io::Result<i64> {
    Ok(client.query(Purpose::Bulk, sql, parameters).await?[0].get(0))
}

/// Deletes the runs that are past their age, and all that deleted runs have left.
pub(crate) async fn expire(client: &Client) -> io::Result<()> {
    while count(client, EXPIRE, &[&BATCH]).await? == BATCH {}
    for sweep in SWEEPS {
        while count(client, sweep, &[]).await? > 0 {}
    }
    for sql in TIDYING {
        client.query(Purpose::Bulk, sql, &[]).await?;
    }
    Ok(())
}

/// Drops ended runs until they take at most `limit` bytes. Room is made in the workflow that takes
/// the most, and there successes go first.
pub(crate) async fn make_room(client: &Client, limit: u64) -> io::Result<()> {
    let sql = "select workflow, sum(greatest(bytes, $1))::bigint from levada.runs
        where term is null and not is_key_only group by workflow";
    let rows = client.query(Purpose::Bulk, sql, &[&FLOOR_BYTES]).await?;
    let mut sizes: BTreeSet<(i64, String)> =
        rows.iter().map(|row| (row.get(1), row.get(0))).collect();
    let mut excess =
        sizes.iter().map(|(bytes, _)| bytes).sum::<i64>() - limit.min(i64::MAX as u64) as i64;
    // A workflow whose runs are all too new keeps its excess until the next time.
    while excess > 0
        && let Some((bytes, workflow)) = sizes.pop_last()
    {
        let mut freed = 0;
        for status in ["succeeded", "cancelled", "failed"] {
            if freed == 0 {
                freed = count(client, EVICT, &[&workflow, &status, &BATCH, &FLOOR_BYTES, &excess])
                    .await?;
            }
        }
        if freed == 0 {
            break;
        }
        excess -= freed;
        sizes.insert((bytes - freed, workflow));
    }
    Ok(())
}

/// Deletes the runs that these nodes had begun to move in, and can no longer finish.
pub(crate) async fn drop_half_moved(client: &Client, removed: &BTreeSet<NodeId>) -> io::Result<()> {
    let terms = Vec::from_iter(removed.iter().map(|node| -1 - i64::from(node.0)));
    let sql = "
        with dropped as (delete from levada.runs where term = any ($1) returning id)
        insert into levada.dropped_runs select id from dropped on conflict do nothing";
    client.query(Purpose::Bulk, sql, &[&terms]).await.map(drop)
}

/// Deletes the packs that neither the controller nor a run has needed for an hour. That leaves time
/// for a run that has begun to be written.
pub(crate) async fn drop_packs(client: &Client, mut in_use: BTreeSet<String>) -> io::Result<()> {
    in_use.extend(needed_versions(client).await?);
    let sql = "
        with used as (update levada.packs set used_at = now() where version = any ($1))
        delete from levada.packs where version <> all ($1) and used_at < now() - interval '1 hour'";
    client.query(Purpose::Bulk, sql, &[&Vec::from_iter(in_use)]).await.map(drop)
}

/// Lists the versions of the runs that are unfinished or can be redriven.
pub(crate) async fn needed_versions(client: &Client) -> io::Result<Vec<String>> {
    let sql =
        "select distinct version from levada.runs where status <> 'succeeded' and not is_key_only";
    Ok(client.query(Purpose::Bulk, sql, &[]).await?.iter().map(|row| row.get(0)).collect())
}

pub(crate) async fn kept_runs(client: &Client, versions: &[String]) -> io::Result<KeptRuns> {
    let sql =
        "select status in ('queued', 'running'), count(*), (array_agg(id order by id desc))[:3] from levada.runs
        where version = any ($1) and status <> 'succeeded' and not is_key_only group by 1";
    let mut kept = KeptRuns::default();
    for row in client.query(Purpose::Bulk, sql, &[&versions]).await? {
        let runs = if row.get(0) { &mut kept.unfinished } else { &mut kept.redrivable };
        let examples = row.get::<_, Vec<&[u8]>>(2).into_iter().filter_map(RunId::from_bytes);
        runs.add_counted(row.get::<_, i64>(1) as usize, examples);
    }
    Ok(kept)
}
