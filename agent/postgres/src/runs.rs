//! The statements behind each request of a home.

use std::io::{self, ErrorKind};
use std::time::Duration;

use bytes::Bytes;
use levada_database::Purpose::{self, Bulk, Heartbeat};
use levada_database::{Client, sql_state};
use levada_home::database::{
    Claim, Commit, Database, Fence, Found, Lookup, Loss, Renewal, Standing, TERM_LEASE,
};
use levada_home::queues::Turns;
use levada_home::{Filter, Head, Queue};
use levada_journal::Slot;
use levada_proto::{NodeId, RunId, TermId};

use crate::batch::Batch;
use crate::record::commit_one_record;
use crate::{finding, slots};

pub struct Postgres {
    pub client: Client,
    /// How long the runs that end at this home are kept.
    pub history_age: Duration,
}

/// Tells the fence's refusals from other errors.
fn fenced<T>(outcome: io::Result<T>) -> io::Result<Result<T, Loss>> {
    match outcome.as_ref().err().and_then(sql_state) {
        Some("LV001") => Ok(Err(Loss::Replaced)),
        Some("LV002") => Ok(Err(Loss::Rewound)),
        _ => outcome.map(Ok),
    }
}

impl Database for Postgres {
    const CHUNK_BYTES: usize = 256 << 10;

    async fn begin_term(&self, term: TermId, node: NodeId) -> io::Result<()> {
        let sql = "
            with new as (insert into levada.terms (id, node) values ($1, $2) on conflict do nothing returning id)
            insert into levada.leases select id, now() + make_interval(secs => $3) from new";
        let seconds = TERM_LEASE.as_secs_f64();
        self.client.query(Heartbeat, sql, &[&term.0, &i32::from(node.0), &seconds]).await.map(drop)
    }

    async fn renew(
        &self,
        term: TermId,
        Renewal { takes_over, ends_others }: Renewal,
    ) -> io::Result<Standing> {
        let (sql, seconds) =
            ("select * from levada.renew($1, $2, $3, $4)", TERM_LEASE.as_secs_f64());
        let rows = self
            .client
            .query(Heartbeat, sql, &[&term.0, &seconds, &takes_over, &ends_others])
            .await?;
        let last_batch = rows[0].get::<_, Option<i64>>(1).map(|batch| batch as u64);
        Ok(Standing { is_live: rows[0].get(0), last_batch, has_orphans: rows[0].get(2) })
    }

    async fn commit(
        &self,
        fence: Fence,
        commits: &[Commit],
    ) -> io::Result<Result<Vec<usize>, Loss>> {
        if commit_one_record(&self.client, fence, commits).await? {
            return Ok(Ok(Vec::new()));
        }
        let Batch { commits, joins_queues, positions, runs, actions, slots, data, larges, lengths } =
            &Batch::new(commits, self.history_age);
        let sql = "select levada.commit_batch($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)";
        let (term, batch) = (&fence.term.0, &(fence.batch as i64));
        let rows = self
            .client
            .query(
                Purpose::Commit,
                sql,
                &[
                    term,
                    batch,
                    commits,
                    joins_queues,
                    positions,
                    runs,
                    actions,
                    slots,
                    data,
                    larges,
                    lengths,
                ],
            )
            .await;
        fenced(
            rows.map(|rows| {
                rows[0].get::<_, Vec<i32>>(0).into_iter().map(|at| at as usize).collect()
            }),
        )
    }

    async fn claim(
        &self,
        fence: Fence,
        claim: Claim,
    ) -> io::Result<Result<Vec<(RunId, Head)>, Loss>> {
        let (term, batch) = (&fence.term.0, &(fence.batch as i64));
        let rows = match claim {
            Claim::Share(most) | Claim::Any(most) => {
                let (sql, is_shared) = (
                    "select * from levada.claim($1, $2, $3, $4)",
                    matches!(claim, Claim::Share(_)),
                );
                self.client
                    .query(Purpose::Commit, sql, &[term, batch, &(most as i32), &is_shared])
                    .await
            }
            Claim::Journal => {
                self.client
                    .query(
                        Purpose::Commit,
                        "select * from levada.claim_journal($1, $2)",
                        &[term, batch],
                    )
                    .await
            }
        };
        fenced(rows.and_then(|rows| rows.iter().map(finding::id_and_head).collect()))
    }

    async fn upload(&self, term: TermId, value: i64, number: u32, chunk: &[u8]) -> io::Result<()> {
        let sql = "
            with begun as (insert into levada.large_values (id, term) values ($1, $2) on conflict do nothing)
            insert into levada.chunks values ($1, $3, $4) on conflict do nothing";
        self.client.query(Bulk, sql, &[&value, &term.0, &(number as i32), &chunk]).await.map(drop)
    }

    async fn read(&self, run: RunId, slot: &Slot) -> io::Result<Option<Bytes>> {
        let sql = "select data, large, length from levada.slots where run = $1 and slot = $2";
        let (run, slot, mut broken) = (run.to_bytes(), slots::encode(slot), None);
        loop {
            let Some(row) = self.client.query_row(Purpose::Lookup, sql, &[&run, &slot]).await?
            else {
                return Ok(None);
            };
            let Some(value) = row.get::<_, Option<i64>>(1) else {
                return Ok(Some(Bytes::copy_from_slice(row.get(0))));
            };
            // The first time, the slot may just have been changed while its chunks were read.
            if broken.replace(value) == Some(value) {
                return Err(io::Error::new(
                    ErrorKind::InvalidData,
                    "the database lacks part of a value",
                ));
            }
            if let Some(bytes) = self.download(value, row.get::<_, i64>(2) as usize).await? {
                return Ok(Some(bytes));
            }
        }
    }

    async fn slots(&self, run: RunId, first: &Slot, limit: usize) -> io::Result<Vec<Slot>> {
        let sql =
            "select slot from levada.slots where run = $1 and slot >= $2 order by slot limit $3";
        let (run, first) = (run.to_bytes(), slots::encode(first));
        let rows =
            self.client.query(Purpose::Lookup, sql, &[&run, &first, &(limit as i64)]).await?;
        rows.iter()
            .map(|row| slots::decode(row.get(0)).ok_or(ErrorKind::InvalidData.into()))
            .collect()
    }

    async fn find(&self, lookup: Lookup<'_>) -> io::Result<Option<Found>> {
        finding::find(&self.client, lookup).await
    }

    async fn list(&self, filter: &Filter, limit: usize) -> io::Result<Vec<Found>> {
        finding::list(&self.client, filter, limit).await
    }

    async fn turns(&self, queues: &[Queue]) -> io::Result<Vec<Turns>> {
        finding::turns(&self.client, queues).await
    }

    async fn has_moved_in(&self, node: NodeId) -> io::Result<bool> {
        let sql = "select from levada.moved_in where node = $1";
        Ok(self.client.query_row(Purpose::Lookup, sql, &[&i32::from(node.0)]).await?.is_some())
    }

    async fn report_rewind(&self) -> io::Result<()> {
        self.client.report_rewind().await
    }
}

impl Postgres {
    /// Reads a large value a chunk at a time. Returns None if one is missing.
    async fn download(&self, value: i64, length: usize) -> io::Result<Option<Bytes>> {
        let sql = "select data from levada.chunks where value = $1 and number = $2";
        let (mut bytes, mut number) = (Vec::with_capacity(length), 0i32);
        while bytes.len() < length {
            let Some(row) = self.client.query_row(Bulk, sql, &[&value, &number]).await? else {
                return Ok(None);
            };
            bytes.extend_from_slice(row.get(0));
            number += 1;
        }
        Ok(Some(bytes.into()))
    }
}
