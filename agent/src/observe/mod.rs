//! What the agent tells of itself and its runs: metrics, records of steps, and traces.

mod failures;
mod metrics;
mod otlp;
mod outcome;
mod pauses;
mod preview;
mod recorder;
mod series;
mod traces;
mod version;

pub(crate) use metrics::Metrics;
pub use otlp::TraceSettings;
pub(crate) use outcome::MESSAGE_BYTES;
pub(crate) use pauses::Pauses;
pub(crate) use preview::preview;
pub(crate) use recorder::Recorder;
pub(crate) use series::Traffic;
pub(crate) use version::VersionMetrics;
