//! The record of who changed what.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// One change. The controller stores it as a line of JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub at: SystemTime,
    pub token_id: String,
    pub token_name: Option<String>,
    /// What was done, in the words of its command, such as `secret set`.
    pub action: String,
    /// What it was done to, such as a secret's name or a run's id.
    pub target: String,
    /// The workflow that it concerns, or the pattern of a secret.
    pub workflow: Option<String>,
}
