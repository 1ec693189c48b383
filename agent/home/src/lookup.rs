//! Finds runs in the database, whichever home has them, and waits for them there.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;

use crate::filter::Filter;
use crate::home::Home;
use crate::host::Host;
use crate::key::Key;
use crate::refusal::Refusal;
use crate::request::Request;
use crate::run::Run;
use crate::shared::database::{Database, Lookup};
use crate::shared::{MOVING_IN, Session};

/// How often a run at another home is looked at: soon at first, and less often as it goes on.
const FIRST_LOOK: Duration = Duration::from_millis(10);
const LAST_LOOK: Duration = Duration::from_secs(1);

impl<H: Host> Home<H> {
    /// Does the same as [`Home::accept`]. With a database, it finds the key's run at any home.
    pub async fn accept_once(self: &Arc<Self>, request: Request<H>) -> Result<Run, Refusal> {
        let Some(key) = request.key.clone().filter(|_| self.shared().is_some()) else {
            return self.accept(request);
        };
        let workflow = request.target.workflow.clone();
        let refusal = match self.accept(request) {
            Ok(run) => match run.wait_until_durable().await {
                Ok(()) => return Ok(run),
                Err(refusal) => refusal,
            },
            Err(refusal) => refusal,
        };
        Box::pin(self.repeat(&workflow, &key)).await.unwrap_or(Err(refusal))
    }

    /// Answers a request that repeats a key, with the key's first run or a refusal. Returns None if
    /// the key is new.
    pub async fn repeat(&self, workflow: &Arc<str>, key: &Key) -> Option<Result<Run, Refusal>> {
        if self.shared().is_none() {
            return self.first_with(&self.history.lock(), workflow, key);
        }
        let found = self.look_up(Lookup::Key { workflow, key: &key.text }).await.transpose()?;
        Some(found.and_then(|first| match first {
            _ if !first.head.key.as_ref().is_some_and(|first| key.has_input(&first.digest)) => {
                Err(Refusal::KeyReused)
            }
            _ if first.head.is_key_only => Err(Refusal::KeyOnly(first.id, first.status())),
            _ => Ok(first),
        }))
    }

    /// Finds a run in the database. Returns None if there is no database.
    pub async fn look_up(&self, lookup: Lookup<'_>) -> Result<Option<Run>, Refusal> {
        let Some(session) = self.reachable()? else {
            // A run that has left the journal is not unknown.
            return self.database_trouble().map_or(Ok(None), |why| Err(Refusal::Unavailable(why)));
        };
        let had_moved_in = session.has_moved_in.load(Relaxed);
        match session.database.find(lookup).await {
            Ok(Some(found)) => {
                let here = self
                    .find(found.id)
                    .filter(|run| found.home == Some(self.options.node) && !run.is_departing());
                Ok(Some(here.unwrap_or_else(|| found.into())))
            }
            Ok(None) if had_moved_in => Ok(None),
            Ok(None) => Err(Refusal::Unavailable(MOVING_IN.into())),
            Err(error) => Err(Refusal::Unavailable(error.to_string())),
        }
    }

    /// Lists up to `limit` runs in the database that pass the filter, newest first.
    pub async fn list_shared(&self, filter: &Filter, limit: usize) -> Result<Vec<Run>, Refusal> {
        let Some(session) = self.reachable()? else { return Ok(Vec::new()) };
        let found = session.database.list(filter, limit).await;
        let found = found.map_err(|error| Refusal::Unavailable(error.to_string()))?;
        Ok(found.into_iter().map(Run::from).collect())
    }

    /// Waits until a run has ended at whichever home, and returns it as it is then.
    pub async fn wait_anywhere(&self, mut run: Run) -> Result<Run, Refusal> {
        let mut pause = FIRST_LOOK;
        loop {
            match run.wait().await {
                Err(Refusal::Moved) => sleep(pause).await,
                ended => {
                    run.refresh();
                    return ended.map(|()| run);
                }
            }
            pause = (pause + pause / 2).min(LAST_LOOK);
            match Box::pin(self.look_up(Lookup::Id(run.id))).await {
                Ok(Some(now)) if now.head.is_key_only => return Err(Refusal::Unknown),
                Ok(Some(now)) => run = now,
                Ok(None) => {
                    let why = "its home was replaced before the run was on record; start it again";
                    return Err(Refusal::Unavailable(why.into()));
                }
                Err(_) => {}
            }
        }
    }

    /// Returns the session, or fails at once if the database is known to be away.
    fn reachable(&self) -> Result<Option<&Session<H::Database>>, Refusal> {
        let away = self.shared().and_then(|session| session.trouble.borrow().renewing.clone());
        away.map_or(Ok(self.shared()), |why| Err(Refusal::Unavailable(why)))
    }
}
