//! Tells a reader of steps, logs or failed attempts that a node has dropped some of them, and why.

use levada_steplog::{Loss, MAX_FAILURE_BYTES, MAX_LARGE_BYTES, MAX_LOG_BYTES, MAX_STEPS};
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Steps,
    Lines,
    Failures,
}

/// One reason for which one node lacks some of a run's steps, lines, or arguments and traces.
#[derive(Serialize, JsonSchema)]
pub(super) struct Dropped {
    node: String,
    /// `run_limit`, `rate_limit`, `retention`, `disk`, `disabled` or `unknown`.
    reason: &'static str,
    /// The same, as a sentence for people.
    message: String,
}

impl Dropped {
    pub fn new(records: Kind, node: &str, loss: Loss) -> Self {
        let (what, option, limit) = match records {
            Kind::Steps => ("steps", "--steps-size", format!("{MAX_STEPS} steps")),
            Kind::Lines => ("lines", "--logs-size", format!("{} MiB", MAX_LOG_BYTES >> 20)),
            Kind::Failures => {
                let limit = format!(
                    "{} MiB of traces and {} MiB of large arguments",
                    MAX_FAILURE_BYTES >> 20,
                    MAX_LARGE_BYTES >> 20
                );
                ("arguments or traces", "--failures-size", limit)
            }
        };
        let because = |why: &str| format!("node {node} dropped {what} of this run: {why}");
        let (reason, message) = match loss {
            Loss::RunLimit => ("run_limit", because(&format!("it keeps {limit} of one run"))),
            Loss::RateLimit => ("rate_limit", because("a function printed too much too quickly")),
            Loss::Retention => {
                ("retention", because(&format!("they were past its {option} or --history-age")))
            }
            Loss::Disk => ("disk", because("it could not write them to its disk")),
            Loss::Disabled => {
                ("disabled", format!("node {node} keeps no {what}: its {option} is 0"))
            }
            Loss::Unknown => (
                "unknown",
                format!("node {node} may have dropped {what} of this run: it is too old to tell"),
            ),
        };
        Self { node: node.to_owned(), reason, message }
    }
}
