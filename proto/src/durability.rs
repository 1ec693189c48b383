use serde::{Deserialize, Serialize};

/// What of a run outlives a crash of its home.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    None,
    /// Its input, its result, and all but about the last second of its calls.
    #[default]
    Run,
    /// The value of each call, before any step reads it.
    Step,
}
