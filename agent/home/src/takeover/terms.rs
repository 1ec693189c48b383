//! Begins a term, renews its lease, and begins another if it is lost.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use levada_proto::{Durability, TermId};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::home::Home;
use crate::host::{Host, Incident, Stance};
use crate::refusal::Refusal;
use crate::shared::database::{Database, Loss, Renewal, Standing, TERM_LEASE};
use crate::shared::{Queue, RETRY_DELAY, Session, Term};

const RENEWAL: Duration = Duration::from_millis(500);
/// How long a home must have been in touch with the database before it ends other terms. After an
/// outage every lease has run out, and each home needs this time to come back.
const GRACE: Duration = Duration::from_secs(4);

impl<H: Host> Home<H> {
    pub(crate) async fn hold_terms(self: Arc<Self>) {
        let session = self.session.get().expect("it was set before");
        loop {
            let (term, queue) = self.begin_term(session).await;
            // The engine must know of the term before its first run, which may precede a renewal.
            self.host.extend_lease(term.id, Instant::now());
            let (term, has_orphans) = (Arc::new(term), watch::Sender::new(false));
            let report = |error: Option<&io::Error>| session.note(|it| &mut it.writing, error);
            let loss = tokio::select! {
                biased;
                loss = term.write_all(queue, &session.database, report) => loss,
                loss = self.renew(session, &term, &has_orphans) => loss,
                never = self.answer_while_away(session) => match never {},
                Ok(never) = async {
                    self.move_in(session, &term).await?;
                    self.balance(session, &term, has_orphans.subscribe()).await
                } => match never {},
            };
            *session.term.lock() = None;
            session.is_releasing.store(false, Relaxed);
            report(None);
            self.give_up_runs(loss).await;
            while loss == Loss::Rewound && session.database.report_rewind().await.is_err() {
                sleep(RETRY_DELAY).await;
            }
        }
    }

    async fn begin_term(&self, session: &Session<H::Database>) -> (Term, Queue) {
        // Other numbers stand for runs that no term holds.
        let id = TermId((self.host.random() >> 1).max(1) as i64);
        loop {
            let outcome = session.database.begin_term(id, self.options.node).await;
            session.note(|it| &mut it.renewing, outcome.as_ref().err());
            if outcome.is_ok() {
                return Term::new(id);
            }
            sleep(RETRY_DELAY).await;
        }
    }

    /// Renews the term's lease until the term is lost, and tells `has_orphans` after each time.
    async fn renew(
        &self,
        session: &Session<H::Database>,
        term: &Term,
        has_orphans: &watch::Sender<bool>,
    ) -> Loss {
        let mut in_touch_since: Option<Instant> = None;
        loop {
            let (asked_at, applied) = (Instant::now(), term.applied());
            let renewal = Renewal {
                takes_over: self.host.stance() == Stance::Serving && session.open_term().is_ok(),
                ends_others: in_touch_since.is_some_and(|since| since + GRACE <= asked_at),
            };
            let outcome = session.database.renew(term.id, renewal).await;
            match &outcome {
                Ok(Standing { last_batch, .. }) if *last_batch < Some(applied) => {
                    return Loss::Rewound;
                }
                Ok(Standing { is_live: false, .. }) => return Loss::Replaced,
                Ok(standing) => {
                    // The database counts from a later moment, so the lease ends here first.
                    *term.leased_until.lock() = asked_at + TERM_LEASE;
                    self.host.extend_lease(term.id, asked_at + TERM_LEASE);
                    in_touch_since.get_or_insert_with(Instant::now);
                    has_orphans.send_replace(standing.has_orphans);
                }
                Err(_) => in_touch_since = None,
            }
            session.note(|it| &mut it.renewing, outcome.as_ref().err());
            sleep(if outcome.is_ok() { RENEWAL } else { RETRY_DELAY }).await;
        }
    }

    /// Whenever the database goes away, lets those have an answer who wait for a run to be durable.
    async fn answer_while_away(&self, session: &Session<H::Database>) -> Infallible {
        let mut changes = session.trouble.subscribe();
        loop {
            let cause = session.next_trouble().await;
            changes.mark_unchanged();
            let runs = self.history.lock().durable_under_way();
            for (id, live) in runs.iter().filter_map(|run| Some((run.id, run.live()?))) {
                if live.hold.is_some() && !live.durable.initialized() {
                    let why = format!("{cause}; run {id} is not on record, and may yet go on");
                    _ = live.unwritable.set(Refusal::Unavailable(why));
                }
            }
            _ = changes.changed().await;
        }
    }

    /// Stops the runs of a term that is lost. Their children that are not durable end with them,
    /// by force, as no call of theirs may begin any more.
    async fn give_up_runs(&self, loss: Loss) {
        let mut runs = self.history.lock().durable_under_way();
        runs.retain(|run| run.live().is_some_and(|live| live.hold.is_some()));
        runs.iter().for_each(|run| run.depart());
        let count = runs.len();
        match loss {
            Loss::Replaced => {
                tracing::warn!(
                    "this node's lease ran out, so other nodes have taken over its {count} run(s)"
                )
            }
            Loss::Rewound => tracing::error!(
                "the database has gone back in time, and has lost commits that it acknowledged; runs go on from what it has"
            ),
        }
        self.host.count_incident(Incident::TermLost(loss));
        for run in runs {
            tokio::task::coop::consume_budget().await;
            let volatile = self.children(run.id, |child| child.head.durability == Durability::None);
            volatile.await.iter().for_each(|child| _ = child.cancel(true));
        }
    }
}
