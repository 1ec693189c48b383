//! What agents tell each other. Messages may arrive in any order.

use serde::{Deserialize, Serialize};

use crate::{Failure, OpId, PlanId, RunId, Scope, Value};

#[derive(Clone, Debug)]
pub struct Message {
    pub news: News,
    /// Null unless the receiver reads it.
    pub value: Value,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum News {
    /// An op has ended, with the message's value. `turn` is the run's choice among a group's nodes.
    Ended { run: RunId, plan: PlanId, turn: u32, op: OpId, scope: Scope },
    /// To the home: a step has failed for good. The message's value is the failure's data.
    Failed { run: RunId, failure: Box<Failure> },
    /// From the home: stop this run's calls and drop its state.
    Abort { run: RunId },
    /// From a home: of its runs before `next`, only these serials are live. Newer `beat`s win.
    Live { beat: u64, next: RunId, serials: Vec<u64> },
}

impl From<News> for Message {
    fn from(news: News) -> Self {
        Self { news, value: Value::Null }
    }
}
