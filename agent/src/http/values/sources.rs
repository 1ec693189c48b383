//! Reads a run's input, and what its home has on record of a step.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use levada_api::{Caller, Problem};
use levada_home::{KEPT_INPUT_BYTES, Run, Status};
use levada_proto::{Durability, Value};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::recent::Recent;
use super::shown::unreadable;
use crate::http::problems::unknown_run;
use crate::http::runs;
use crate::http::state::{Records, RunStarter};
use crate::version::Version;

/// The most requests that read values at once, since each value passes through memory whole.
const READS_AT_ONCE: usize = 4;
/// How long a version that is no longer deployed may take to load.
const LOAD_PATIENCE: Duration = Duration::from_secs(10);
/// How long the walk over a run's records may take.
const WALK_PATIENCE: Duration = Duration::from_secs(30);

/// The state of the routes for a run's values.
pub(super) struct Sources {
    pub starter: Arc<RunStarter>,
    pub records: Arc<Records>,
    pub recent: Arc<Recent>,
    pub permits: Semaphore,
}

/// One execution of a step: its id, and its item and iteration in each block around it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Execution {
    pub step: String,
    pub items: Vec<u32>,
    pub turns: Vec<u32>,
}

impl std::fmt::Display for Execution {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.step)?;
        self.items.iter().try_for_each(|item| write!(f, "[{item}]"))?;
        self.turns.iter().try_for_each(|turn| write!(f, "({turn})"))
    }
}

impl Sources {
    pub fn new(starter: &Arc<RunStarter>, records: &Arc<Records>) -> Arc<Self> {
        let (starter, records) = (starter.clone(), records.clone());
        let permits = Semaphore::new(READS_AT_ONCE);
        Arc::new(Self { starter, records, recent: Arc::default(), permits })
    }

    pub async fn find(&self, id: &str, caller: &Caller) -> Result<Run, Problem> {
        runs::find(&self.records.home, id, caller).await
    }

    /// Returns the run's input as it was given, with any secrets.
    pub async fn input(&self, run: &Run) -> Result<Value, Problem> {
        let id = run.id;
        let why = match self.records.home.input_of(run).await {
            Ok(Some(input)) => return Ok(input),
            Ok(None) if run.status() == Status::Succeeded => {
                format!("a run that succeeds keeps one of up to {} KiB", KEPT_INPUT_BYTES >> 10)
            }
            Ok(None) if run.head.durability == Durability::None => {
                "it is too large for a run whose `durability` is `none`".into()
            }
            Ok(None) => "it could not be written".into(),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(unknown_run(&id.to_string()));
            }
            Err(error) if error.kind() == ErrorKind::NotConnected => {
                return Err(Problem::unavailable(error.to_string()));
            }
            Err(error) => return Err(unreadable(format_args!("the input of run {id}"), error)),
        };
        Err(Problem::new(StatusCode::GONE, format!("the input of run {id} was not kept: {why}")))
    }

    /// Returns the run's version. A version that is no longer deployed is kept only for runs that
    /// have not succeeded.
    pub async fn version(&self, run: &Run) -> Option<Arc<Version>> {
        match self.records.masks.loaded_version(run) {
            Some(version) => Some(version),
            None if run.status() == Status::Succeeded => None,
            None if run.head.durability == Durability::None => None,
            None => timeout(LOAD_PATIENCE, self.records.home.version_of(run)).await.ok()?.ok(),
        }
    }

    /// Returns a step's arguments and result, as far as the home's records tell them. An error is a
    /// clause that says why those cannot be read.
    pub async fn on_record(
        &self,
        run: &Run,
        version: Option<&Arc<Version>>,
        Execution { step, items, turns }: &Execution,
    ) -> Result<[Option<Value>; 2], String> {
        let home = &self.records.home;
        let Some(input) = home.input_of(run).await.map_err(|error| error.to_string())? else {
            return Ok([None, None]);
        };
        let version = match version {
            Some(version) => version,
            None if run.status() == Status::Succeeded => return Ok([None, None]),
            None if run.head.durability == Durability::None => return Ok([None, None]),
            None => return Err("its version cannot be loaded".into()),
        };
        let walk = home.inspect(run, (version, &input), (step, items, turns));
        let found = timeout(WALK_PATIENCE, walk).await.map_err(|_| "that takes too long")??;
        Ok([found.arguments, found.result])
    }
}
