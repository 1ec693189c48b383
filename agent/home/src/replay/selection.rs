//! Chooses the records that a recovery or a redrive keeps.

use std::ops::Range;

use levada_engine::{Part, Progress, step_key};
use levada_proto::OpId;
use levada_workflow::OpKind;

use super::rewrite::Replay;
use super::stored::{Content, Kind};
use super::subject::{Read, Subject};
use super::tries;
use super::walk::{Purpose, Walk};
use crate::host::Host;

impl<H: Host> Subject<'_, H> {
    /// Chooses the records for an epoch that follows a crash or a lost node.
    pub async fn recover(&self) -> Read<Replay> {
        let stored = self.stored().await?;
        let wanted = Walk::new(self, &stored, Purpose::Recovery).finish().await?.0;
        let mut replay = Replay::new(stored, wanted).await;
        for record in replay.stored.records() {
            tokio::task::coop::consume_budget().await;
            let (key, kind) = (&record.key, &self.graph().op(record.op).kind);
            if record.kind == Kind::Id && matches!(kind, OpKind::Child { .. }) {
                let name = self.read(key).await?.as_text().unwrap_or_default().to_owned();
                let step = step_key(self.graph(), record.op, &record.scope);
                replay.child_steps.insert(name, step);
            }
            if replay.wanted.contains_key(key) {
                continue;
            }
            let content = match (record.kind, kind) {
                // A deadline stays, since the clock has gone on whatever is done again.
                (Kind::Deadline, _) => Content::Stored(key.clone()),
                // Ids stay through a recovery, but not those of calls that a handler may have
                // undone.
                (Kind::Value, OpKind::Try(_)) => {
                    let Progress { redrives, generation, part, .. } =
                        self.read_progress(key).await?.0;
                    let next = generation + u32::from(part != Part::Try);
                    Content::New(tries::anew(redrives, next).to_record())
                }
                _ => continue,
            };
            replay.wanted.insert(key.clone(), content);
        }
        Ok(replay)
    }

    /// Chooses the records for a redrive on the version of `next`, which may be this one. The ops
    /// in `from` are done again.
    pub async fn redrive(&self, next: &Subject<'_, H>, from: Option<Range<OpId>>) -> Read<Replay> {
        let stored = self.stored().await?;
        let wanted = if std::ptr::eq(self.graph(), next.graph()) && from.is_none() {
            Walk::new(self, &stored, Purpose::Redrive).finish().await?.0
        } else {
            let survey = Walk::new(self, &stored, Purpose::Survey).finish().await?.1;
            let purpose = Purpose::Match { earlier: &survey, from };
            Walk::new(next, &stored, purpose).finish().await?.0
        };
        Ok(Replay::new(stored, wanted).await)
    }
}
