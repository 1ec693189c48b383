//! Takes over the runs that have no home, or hands runs on if this home is leaving.
//!
//! A child lives beside its parent, so a run moves with all its unfinished descendants, its
//! **family**.

use std::convert::Infallible;
use std::io;
use std::ops::Bound::Unbounded;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use levada_proto::RunId;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::history::History;
use crate::home::Home;
use crate::host::{Host, Incident, Stance};
use crate::pacing::PAGE;
use crate::record::Head;
use crate::run::Run;
use crate::shared::database::{Claim, Commit, Condition};
use crate::shared::{Hold, Session, Term};

/// How long each home has to claim its share, before any other takes that too.
const SHARE_PATIENCE: Duration = Duration::from_millis(1200);

impl<H: Host> Home<H> {
    /// Claims or releases runs after each renewal of the lease. Returns only if the term is lost.
    pub(super) async fn balance(
        self: &Arc<Self>,
        session: &Session<H::Database>,
        term: &Arc<Term>,
        mut has_orphans: watch::Receiver<bool>,
    ) -> io::Result<Infallible> {
        let mut orphans_since = None;
        loop {
            _ = has_orphans.changed().await;
            let are_any = *has_orphans.borrow_and_update();
            orphans_since = are_any.then(|| orphans_since.unwrap_or_else(Instant::now));
            match (self.host.stance(), orphans_since) {
                (Stance::Leaving, _) => self.release_waiting(session, term).await?,
                (Stance::Serving, Some(since)) => {
                    let claim =
                        if since.elapsed() < SHARE_PATIENCE { Claim::Share } else { Claim::Any };
                    self.claim_all(term, claim).await?
                }
                _ => {}
            }
        }
    }

    async fn claim_all(
        self: &Arc<Self>,
        term: &Arc<Term>,
        claim: fn(u32) -> Claim,
    ) -> io::Result<()> {
        while let room @ 1.. = self.room_for_orphans().min(PAGE) {
            let claimed = term.claim(claim(room as u32)).await?;
            let count = claimed.len();
            if count > 0 {
                tracing::info!("took over {count} run(s)");
                self.host.count_incident(Incident::Takeover(count));
                self.adopt(term, claimed).await;
            }
            if count < room {
                break;
            }
        }
        Ok(())
    }

    /// Recovers runs that the term has claimed.
    pub(super) async fn adopt(self: &Arc<Self>, term: &Arc<Term>, claimed: Vec<(RunId, Head)>) {
        // A task from an earlier term, or of a redrive that will be refused, may still be here.
        let former = |(id, _): &(RunId, Head)| self.find(*id).filter(|run| run.live().is_some());
        while let formers = Vec::from_iter(claimed.iter().filter_map(former))
            && !formers.is_empty()
        {
            for former in formers {
                _ = former.wait().await;
            }
        }
        let begin = |(id, head)| {
            self.history.lock().begin(id, head, Some(Hold::new(term.clone(), Condition::Held)))
        };
        self.resume(claimed.into_iter().map(begin).collect());
    }

    /// Gives up the families in which every run waits.
    async fn release_waiting(&self, session: &Session<H::Database>, term: &Term) -> io::Result<()> {
        let runs = self.history.lock().durable_under_way();
        for page in runs.chunks(PAGE) {
            let families =
                page.iter().filter_map(|run| movable_family(&self.history.lock(), run.id));
            let leaving: Vec<Run> = families.flatten().collect();
            if leaving.is_empty() {
                tokio::task::yield_now().await;
                continue;
            }
            session.is_releasing.store(true, Relaxed);
            leaving.iter().for_each(Run::depart);
            let mut releases = Vec::with_capacity(leaving.len());
            for run in leaving {
                _ = run.wait().await;
                releases.push(Commit {
                    run: run.id,
                    condition: Condition::Release,
                    head: None,
                    changes: Vec::new(),
                });
            }
            // The release of a run that has ended after all is refused, which does no harm.
            term.commit(releases).await?;
            session.is_releasing.store(false, Relaxed);
        }
        Ok(())
    }
}

/// Returns a run and its descendants, if it has no parent here and all of them can move now.
fn movable_family(history: &History, root: RunId) -> Option<Vec<Run>> {
    let root = history.get(root)?;
    let parent = root.head.parent.as_ref().and_then(|parent| history.get(parent.run));
    if parent.and_then(Run::live).is_some() {
        return None;
    }
    let (mut family, mut next) = (vec![root.clone()], 0);
    while let Some(run) = family.get(next) {
        let live = run.live()?;
        // A cancel is not on record, so it would be lost.
        if live.hold.is_none() || live.cancelled.initialized() || !run.is_waiting() {
            return None;
        }
        let children = history.children(run.id, Unbounded).map(|(_, child)| child);
        family.extend(children.filter(|child| child.live().is_some()).cloned());
        next += 1;
    }
    Some(family)
}
