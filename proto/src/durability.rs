use serde::{Deserialize, Serialize};

/// What of a run outlives a crash of its home.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    None,
    /// Its input, and its result.
    #[default]
    Run,
    /// Also the value of each call.
    Step,
}
