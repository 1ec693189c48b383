//! The packs of workflows' versions. Their readers check them against their ids.

use std::io;

use crate::client::{Client, Purpose};

const CHUNK_BYTES: usize = 256 << 10;

/// Stores a pack, over any copy that is there.
pub async fn put(client: &Client, version: &str, pack: &[u8]) -> io::Result<()> {
    let begin = "insert into levada.packs (version) values ($1)
        on conflict (version) do update set used_at = now()";
    client.query(Purpose::Bulk, begin, &[&version]).await?;
    let add = "insert into levada.pack_chunks values ($1, $2, $3)
        on conflict (version, number) do update set data = excluded.data";
    for (chunk, number) in pack.chunks(CHUNK_BYTES).zip(0i32..) {
        client.query(Purpose::Bulk, add, &[&version, &number, &chunk]).await?;
    }
    let finish = "update levada.packs set chunks = $2 where version = $1";
    let chunks = pack.len().div_ceil(CHUNK_BYTES) as i32;
    client.query(Purpose::Bulk, finish, &[&version, &chunks]).await.map(drop)
}

/// Returns a pack, or None if the database lacks any of it.
pub async fn get(client: &Client, version: &str) -> io::Result<Option<Vec<u8>>> {
    let count = "select chunks from levada.packs where version = $1 and chunks is not null";
    let Some(count) = client.query_row(Purpose::Bulk, count, &[&version]).await? else {
        return Ok(None);
    };
    let read = "select data from levada.pack_chunks where version = $1 and number = $2";
    let mut pack = Vec::new();
    for number in 0..count.get::<_, i32>(0) {
        let Some(row) = client.query_row(Purpose::Bulk, read, &[&version, &number]).await? else {
            return Ok(None);
        };
        pack.extend_from_slice(row.get(0));
    }
    Ok(Some(pack))
}
