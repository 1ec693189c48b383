//! The JSON of the routes about the cluster. These comments go into the OpenAPI document.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use levada_proto::{Role, Strategy};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(inline, extend("format" = "date-time"))]
pub struct Time(String);

impl Time {
    pub fn to_the_second(at: SystemTime) -> Self {
        Self(humantime::format_rfc3339_seconds(at).to_string())
    }

    /// Converts microseconds since 1970 to a time.
    pub fn from_micros(at: u64) -> Self {
        Self(humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_micros(at)).to_string())
    }

    /// Converts seconds since 1970 to a time.
    pub fn from_seconds(at: i64) -> Self {
        Self::to_the_second(UNIX_EPOCH + Duration::from_secs(at.max(0) as u64))
    }

    pub fn to_micros(&self) -> Option<u64> {
        Some(humantime::parse_rfc3339(&self.0).ok()?.duration_since(UNIX_EPOCH).ok()?.as_micros()
            as u64)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An RFC 9457 problem.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Problem")]
pub struct ProblemDetails {
    pub r#type: &'static str,
    pub title: &'static str,
    pub status: u16,
    /// Names the cause.
    pub detail: String,
    /// Of a run that failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Box<RunError>>,
}

#[derive(Serialize, JsonSchema)]
pub struct RunError {
    /// `exception`, `timeout`, `out_of_memory`, `crashed`, `expression`, `failed` or `cancelled`.
    pub kind: &'static str,
    /// The exception's bare class name, or the `type` of a `fail` step.
    pub r#type: Option<String>,
    pub message: String,
    /// That of a `fail` step, or a command's exit status.
    pub data: serde_json::Value,
    pub step: Option<String>,
    /// The index of each `foreach` around the step.
    pub items: Vec<u32>,
    pub attempts: u32,
    /// Python's traceback; after a crash, the last that the instance printed.
    pub trace: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Workflows {
    pub workflows: Vec<Workflow>,
}

#[derive(Serialize, JsonSchema)]
pub struct Workflow {
    pub name: String,
    pub version: String,
    pub deployed_at: Time,
}

#[derive(Serialize, JsonSchema)]
pub struct Deployed {
    #[serde(flatten)]
    pub workflow: Workflow,
    /// False if this version was active already.
    pub changed: bool,
    pub warnings: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RollingBack {
    /// Answer 409 unless this is the active version, so that a repeated request does no harm.
    pub from: Option<String>,
    /// The kept version to go back to; all later ones are dropped. By default the one before.
    pub to: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Versions {
    /// Newest first.
    pub versions: Vec<Version>,
}

#[derive(Serialize, JsonSchema)]
pub struct Version {
    pub version: String,
    pub active: bool,
    /// When it was deployed, or last rolled back to.
    pub deployed_at: Time,
    /// The token that did that. Null for `levada dev`, and for a release that did not record it.
    pub token_id: Option<String>,
    pub token_name: Option<String>,
    /// Empty where functions run as processes.
    pub images: Vec<Image>,
}

#[derive(Serialize, JsonSchema)]
pub struct Image {
    pub image: String,
    pub digest: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Paused {
    pub workflow: String,
    pub paused: bool,
    /// False if it was so already.
    pub changed: bool,
    pub warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Plan {
    pub version: String,
    pub revision: u32,
    /// `hash` or `grouped`.
    #[schemars(with = "String")]
    pub strategy: Strategy,
    pub reason: String,
    pub groups: Vec<Group>,
    pub estimated_seconds: Option<f64>,
    pub critical_path: Vec<String>,
    pub edges: Vec<PlannedEdge>,
    pub warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Group {
    pub steps: Vec<String>,
    pub nodes: Vec<String>,
    /// Whether the items of a `foreach` go round its nodes.
    pub spread: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct PlannedEdge {
    pub from: String,
    pub to: String,
    /// In an average run.
    pub bytes: u64,
    pub merged: bool,
    pub why: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Memory {
    pub functions: Vec<FunctionMemory>,
}

#[derive(Serialize, JsonSchema)]
pub struct FunctionMemory {
    pub name: String,
    /// What it asks for.
    pub memory_bytes: u64,
    pub peak_bytes: Option<u64>,
    /// What an instance takes of its node, once its limit has come down towards that peak.
    pub counted_bytes: u64,
    pub suggested_bytes: Option<u64>,
    /// Set for a function that mostly waits, and takes one call at a time.
    pub suggested_calls_per_instance: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
pub struct Nodes {
    pub nodes: Vec<Node>,
    pub controllers: Vec<Controller>,
    /// Null if each daemon keeps its state on its own disk.
    pub database: Option<Database>,
    pub warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Controller {
    pub url: String,
    /// `leader`, `standby` or `down`.
    pub status: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub struct Database {
    /// The host and port of its primary.
    pub server: String,
    /// The nodes whose journals have yet to be moved in.
    pub moving_in: Vec<String>,
    /// What could lose an acknowledged commit, or expose one.
    pub risks: Vec<Risk>,
    /// When it was last found to have gone back in time, if that was within a week.
    pub rewound_at: Option<Time>,
    /// The last ten homes that were lost with runs within a week, newest first.
    pub takeovers: Vec<Takeover>,
}

#[derive(Serialize, JsonSchema)]
pub struct Risk {
    pub detail: String,
    pub remedy: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Takeover {
    pub at: Time,
    /// The node that was lost. Null if it has been removed since.
    pub from: Option<String>,
    pub runs: u64,
}

#[derive(Serialize, JsonSchema)]
pub struct Node {
    pub name: String,
    /// `up`, `draining` or `down`.
    pub status: &'static str,
    pub url: String,
    pub cores: u32,
    pub slots: u32,
    pub memory_bytes: u64,
    pub store_quota_bytes: u64,
    /// How far the `memory` of its instances is beyond what would fit if none were reclaimed.
    pub gained_bytes: u64,
    pub labels: BTreeMap<String, String>,
    /// How many of each kind. This and `volumes` have only what the token's workflows may use.
    pub devices: BTreeMap<String, u32>,
    pub volumes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Draining {
    pub name: String,
    /// True if it is up, and no run needs it any more.
    pub drained: bool,
    pub up: bool,
    /// What must happen before it is drained, as text for people.
    pub waiting_for: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemovingNode {
    /// Remove it even if it is down, or has runs that are unfinished or can be redriven.
    #[serde(default)]
    pub lose_runs: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeletingSecret {
    /// Delete it even if workflows or runs need it.
    #[serde(default)]
    pub force: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Tokens {
    pub tokens: Vec<Token>,
}

#[derive(Serialize, JsonSchema)]
pub struct Token {
    pub id: String,
    pub name: Option<String>,
    #[schemars(with = "String")]
    pub role: Role,
    pub workflow: Option<String>,
    pub expires_at: Option<Time>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WantedToken {
    /// What lists and the audit log call it.
    pub name: Option<String>,
    /// `admin`, `deploy`, `invoke`, `signal`, `read`, `metrics`, `hook`, `join` or `controller`.
    #[schemars(with = "String")]
    pub role: Role,
    /// The workflows that it is limited to: a name, or a pattern such as `data-*`.
    pub workflow: Option<String>,
    /// A duration such as `1h`, or seconds.
    pub ttl: Option<serde_json::Value>,
}

#[derive(Serialize, JsonSchema)]
pub struct NewToken {
    #[serde(flatten)]
    pub about: Token,
    /// It is shown only here.
    pub token: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Secrets {
    pub secrets: Vec<Secret>,
}

#[derive(Serialize, JsonSchema)]
pub struct Secret {
    pub name: String,
    /// The workflows that may list it.
    pub workflow: Option<String>,
    pub set_at: Time,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SettingSecret {
    /// The workflows that may list it, such as `data-*`. By default those that it had, or the token's.
    pub workflow: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WantedAudit {
    /// How far back to go, such as `7d`.
    pub since: Option<String>,
    /// By default 1,000, and at most 100,000.
    pub limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct Audit {
    /// Newest first.
    pub entries: Vec<AuditEntry>,
    /// True if `limit` left older entries out.
    pub more: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct AuditEntry {
    pub at: Time,
    pub token_id: String,
    pub token_name: Option<String>,
    /// The command, such as `deploy` or `secret set`.
    pub action: String,
    pub target: String,
    pub workflow: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ScrapeTarget {
    pub targets: [SocketAddr; 1],
    pub labels: BTreeMap<&'static str, String>,
}
