//! Finds and lists runs, and reads their queues.

use std::io;

use levada_database::{Client, Purpose, Row};
use levada_home::Status::{self, Cancelled, Failed, Queued, Running, Succeeded};
use levada_home::database::{Found, Lookup};
use levada_home::queues::Turns;
use levada_home::{Filter, Head, Queue, WhenFull};
use levada_proto::{NodeId, RunId};

/// Selects what [`found`] reads, from the runs `r` that the rest of the statement names.
macro_rules! select {
    ($rest:literal) => {
        concat!(
            "select r.id, r.head, r.is_key_only,
                (select node from levada.terms where id = r.term and ended_at is null) ",
            $rest
        )
    };
}

const BY_ID: &str = select!("from levada.runs r where id = $1");
const BY_KEY: &str = select!("from levada.runs r where key = $1 and workflow = $2");
const CHILD: &str = select!(
    "from levada.runs r where parent = $1 and child_name = $2 and not is_key_only
     order by created_at desc limit 1"
);

/// The newest runs of each workflow and status come straight from an index, so the time does not
/// grow with the history.
const NEWEST: &str = select!(
    "from (
        select newest.* from unnest($1::text[]) w (name), unnest($2::text[]) s (name), lateral (
            select created_at, id from levada.runs
            where workflow = w.name and status = s.name and not is_key_only and (created_at, id) < ($3, $4)
            order by created_at desc, id desc limit $5
        ) newest
        order by created_at desc, id desc limit $5
     ) chosen join levada.runs r using (id)
     order by r.created_at desc, r.id desc"
);

/// The same among the runs with a key, or with a parent. The other of the two may be null.
const NEWEST_AMONG: &str = select!(
    "from (
        select * from levada.runs where key = $6
        union all
        select * from levada.runs where parent = $7 and $6 is null
        offset 0
     ) r
     where workflow = any ($1) and status = any ($2) and not is_key_only and (created_at, id) < ($3, $4)
        and ($7 is null or parent = $7)
     order by created_at desc, id desc limit $5"
);

/// Gives a row for each queue, with the entries that are due and those that are replaced.
const TURNS: &str = "
    select
        array(select entry from levada.runs where queue = q.name order by place limit q.most),
        array(select entry from levada.runs where queue = q.name and q.replaces order by place desc offset q.most)
    from unnest($1::text[], $2::bigint[], $3::bool[]) with ordinality q (name, most, replaces, number)
    order by number";

pub(crate) async fn turns(client: &Client, queues: &[Queue]) -> io::Result<Vec<Turns>> {
    let names = Vec::from_iter(queues.iter().map(|queue| &*queue.name));
    let limits = Vec::from_iter(queues.iter().map(|queue| i64::from(queue.limit)));
    let replaces = Vec::from_iter(queues.iter().map(|queue| queue.when_full == WhenFull::Replace));
    let rows = client.query(Purpose::Lookup, TURNS, &[&names, &limits, &replaces]).await?;
    let entries = |row: &Row, column: usize| {
        row.get::<_, Vec<i64>>(column).into_iter().map(i64::cast_unsigned).collect()
    };
    Ok(rows.iter().map(|row| Turns { due: entries(row, 0), replaced: entries(row, 1) }).collect())
}

pub(crate) async fn find(client: &Client, lookup: Lookup<'_>) -> io::Result<Option<Found>> {
    let row = match lookup {
        Lookup::Id(id) => client.query_row(Purpose::Lookup, BY_ID, &[&id.to_bytes()]).await,
        // No name has a zero byte, which the server would refuse.
        Lookup::Key { workflow, .. } if workflow.contains('\0') => Ok(None),
        Lookup::Key { workflow, key } => {
            client.query_row(Purpose::Lookup, BY_KEY, &[&key, &workflow]).await
        }
        Lookup::Child { parent, name } => {
            client.query_row(Purpose::Lookup, CHILD, &[&parent.to_bytes(), &name]).await
        }
    };
    row?.as_ref().map(found).transpose()
}

pub(crate) async fn list(client: &Client, filter: &Filter, limit: usize) -> io::Result<Vec<Found>> {
    let Filter { status, key, parent, before, .. } = filter;
    if key.as_ref().is_some_and(|key| key.contains('\0')) {
        return Ok(Vec::new());
    }
    let names = client.query(Purpose::Bulk, "select * from levada.workflows()", &[]).await?;
    let names = names.iter().map(|row| row.get::<_, &str>(0));
    let workflows: Vec<&str> = names.filter(|name| filter.has_workflow(name)).collect();
    let all = [Queued, Running, Succeeded, Failed, Cancelled].into_iter();
    let statuses: Vec<_> =
        all.filter(|it| status.is_none_or(|wanted| wanted == *it)).map(Status::name).collect();
    let (at, id) = before.map_or((u64::MAX, Vec::new()), |(at, id)| (at, id.to_bytes()));
    let (at, limit) =
        (i64::try_from(at).unwrap_or(i64::MAX), i64::try_from(limit).unwrap_or(i64::MAX));
    let rows = match (key, parent.map(RunId::to_bytes)) {
        (None, None) => {
            client.query(Purpose::Bulk, NEWEST, &[&workflows, &statuses, &at, &id, &limit]).await
        }
        (key, parent) => {
            client
                .query(
                    Purpose::Bulk,
                    NEWEST_AMONG,
                    &[&workflows, &statuses, &at, &id, &limit, key, &parent],
                )
                .await
        }
    };
    rows?.iter().map(found).collect()
}

/// Reads a run's id and head from the first two columns.
pub(crate) fn id_and_head(row: &Row) -> io::Result<(RunId, Head)> {
    let id = RunId::from_bytes(row.get(0)).ok_or(io::ErrorKind::InvalidData)?;
    Ok((id, serde_json::from_str(row.get(1))?))
}

fn found(row: &Row) -> io::Result<Found> {
    let (id, mut head) = id_and_head(row)?;
    head.is_key_only = row.get(2);
    Ok(Found { id, head, home: row.get::<_, Option<i32>>(3).map(|node| NodeId(node as u16)) })
}
