//! The options by which `runs`, `cancel` and `redrive` select runs.

pub type Query = Vec<(&'static str, Option<String>)>;

#[derive(clap::Args)]
#[group(id = "filters")]
pub struct Filters {
    /// Only the runs of this workflow
    #[arg(long, value_name = "NAME")]
    workflow: Option<String>,
    /// Only those in this state
    #[arg(long, value_parser = ["queued", "running", "succeeded", "failed", "cancelled"])]
    status: Option<String>,
    /// Only those with this idempotency key
    #[arg(long)]
    key: Option<String>,
    /// Only the children of this run
    #[arg(long, value_name = "RUN")]
    parent: Option<String>,
    /// Only those created since then: a duration ago such as 12h, a date, or an RFC 3339 time
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only those created before then
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Only so many of the newest, up to 1000
    #[arg(long, value_name = "N")]
    pub limit: Option<u32>,
}

impl Filters {
    /// True if they would select every run. A limit alone is no filter.
    pub fn is_empty(&self) -> bool {
        self.query().iter().all(|(name, value)| value.is_none() || *name == "limit")
    }

    pub fn query(&self) -> Query {
        vec![
            ("workflow", self.workflow.clone()),
            ("status", self.status.clone()),
            ("key", self.key.clone()),
            ("parent", self.parent.clone()),
            ("since", self.since.clone()),
            ("until", self.until.clone()),
            ("limit", self.limit.map(|limit| limit.to_string())),
        ]
    }
}
