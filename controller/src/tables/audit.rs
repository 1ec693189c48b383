//! The audit log in the database. Its entries are sealed, so that no node can read or add one.

use std::io;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use levada_database::{Client, Purpose};
use levada_proto::audit::Entry;
use levada_system::Sealer;
use sha2::{Digest, Sha256};

const NAME: &str = "an entry of the audit log";
const PAGE: usize = 2000;
const KEPT_ENTRIES: i64 = 200_000;

#[derive(Clone)]
pub(crate) struct AuditTable {
    pub client: Client,
    pub sealer: Arc<Sealer>,
}

fn nanos(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as i64
}

impl AuditTable {
    /// Adds the entries that are not there yet.
    pub async fn append(&self, entries: &[Entry]) -> io::Result<()> {
        let sql = "insert into levada.audit
            select * from unnest($1::bigint[], $2::bytea[], $3::bytea[]) on conflict do nothing";
        for page in entries.chunks(PAGE) {
            let times: Vec<_> = page.iter().map(|entry| nanos(entry.at)).collect();
            let digests: Vec<_> =
                page.iter().map(|entry| Sha256::digest(&entry.target)[..8].to_vec()).collect();
            let seal =
                |entry| serde_json::to_vec(entry).map(|json| self.sealer.seal_bytes(NAME, json));
            let sealed: Vec<_> = page.iter().map(seal).collect::<Result<_, _>>()?;
            self.client.query(Purpose::Commit, sql, &[&times, &digests, &sealed]).await?;
        }
        Ok(())
    }

    /// Returns the wanted entries from `since` on, newest first, until it has more than `enough`.
    pub async fn read(
        &self,
        since: SystemTime,
        enough: usize,
        is_wanted: impl Fn(&Entry) -> bool,
    ) -> io::Result<Vec<Entry>> {
        let sql = "select at, digest, sealed from levada.audit
            where at >= $1 and (at, digest) < ($2, $3) order by at desc, digest desc limit $4";
        let (since, mut at, mut digest, mut found) =
            (nanos(since), i64::MAX, Vec::<u8>::new(), Vec::new());
        while found.len() <= enough {
            let rows = self
                .client
                .query(Purpose::Bulk, sql, &[&since, &at, &digest, &(PAGE as i64)])
                .await?;
            let Some(last) = rows.last() else { break };
            (at, digest) = (last.get(0), last.get(1));
            let opened = rows.iter().filter_map(|row| self.sealer.open_bytes(NAME, row.get(2)));
            found.extend(
                opened.filter_map(|json| serde_json::from_slice(&json).ok()).filter(&is_wanted),
            );
        }
        Ok(found)
    }

    pub async fn drop_oldest(&self) -> io::Result<()> {
        let sql = "delete from levada.audit
            where at < (select at from levada.audit order by at desc offset $1 limit 1)";
        self.client.query(Purpose::Bulk, sql, &[&KEPT_ENTRIES]).await.map(drop)
    }
}
