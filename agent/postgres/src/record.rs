//! The batch that a lone run under `step` durability sends for each call: one small record.
//!
//! A plain statement does that in two thirds of the time of `levada.commit_batch`.

use std::io;

use levada_database::{Client, Purpose};
use levada_home::database::{Commit, Condition, Content, Fence, SlotChange};

use crate::slots;

/// The fence is that of `levada.advance`.
const SQL: &str = "
    with fence as (
        update levada.terms set batch = $2, refused = '{}'
        where id = $1 and ended_at is null and batch = $2::bigint - 1
            and (select term from levada.runs where id = $3) = $1
        returning id
    )
    insert into levada.slots select $3, $4, $5, null, octet_length($5::bytea) from fence
    on conflict (run, slot) do update
    set data = excluded.data, large = null, length = excluded.length
    returning true";

/// Returns false, having changed nothing, if the batch has another shape, is a repeat or is refused.
pub(crate) async fn commit_one_record(
    client: &Client,
    fence: Fence,
    commits: &[Commit],
) -> io::Result<bool> {
    let [Commit { run, condition: Condition::Held, head: None, changes }] = commits else {
        return Ok(false);
    };
    let [SlotChange::Put(slot, Content::Inline(bytes))] = &changes[..] else { return Ok(false) };
    let (batch, run, slot) = (fence.batch as i64, run.to_bytes(), slots::encode(slot));
    let row = client
        .query_row(Purpose::Commit, SQL, &[&fence.term.0, &batch, &run, &slot, &&bytes[..]])
        .await?;
    Ok(row.is_some())
}
