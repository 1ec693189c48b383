//! The filters by which a request selects runs.

use levada_api::Problem;
use levada_home::{Micros, Status};
use levada_proto::RunId;

use super::times;

/// Declares a query that has the filters, and the given fields after them. `serde(flatten)` would
/// let unknown parameters through, and a mistyped filter must not select more runs.
macro_rules! query_with_filters {
    ($name:ident { $($fields:tt)* }) => {
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub(super) struct $name {
            /// Only the runs of this workflow.
            workflow: Option<String>,
            /// Only those in this state.
            #[schemars(with = "Option<String>")]
            status: Option<levada_home::Status>,
            /// Only those with this idempotency key.
            key: Option<String>,
            /// Only the children of this run.
            parent: Option<String>,
            /// Only those created at or after this: a duration ago such as `12h`, a date, or RFC 3339.
            since: Option<String>,
            /// Only those created before this.
            until: Option<String>,
            $($fields)*
        }

        impl $name {
            fn filters(&self) -> Result<Filters, levada_api::Problem> {
                let (workflow, status, key) = (self.workflow.clone(), self.status, self.key.clone());
                let plain = Filters { workflow, status, key, ..Filters::default() };
                plain.with_parsed(self.parent.as_deref(), self.since.as_deref(), self.until.as_deref())
            }
        }
    };
}
pub(super) use query_with_filters;

#[derive(Clone, Default, PartialEq)]
pub(super) struct Filters {
    pub workflow: Option<String>,
    pub status: Option<Status>,
    pub key: Option<String>,
    pub parent: Option<RunId>,
    pub since: Option<Micros>,
    pub until: Option<Micros>,
}

impl Filters {
    pub fn with_parsed(
        self,
        parent: Option<&str>,
        since: Option<&str>,
        until: Option<&str>,
    ) -> Result<Self, Problem> {
        let parent = parent.map(str::parse).transpose();
        let parent = parent.map_err(|()| Problem::bad_request("`parent` must be a run's id"))?;
        let now = levada_system::wall_clock();
        let read =
            |name, text: Option<&str>| text.map(|text| times::read(name, text, now)).transpose();
        match (read("since", since)?, read("until", until)?) {
            (Some(since), Some(until)) if since > until => {
                Err(Problem::bad_request("`since` is later than `until`"))
            }
            (since, until) => Ok(Self { parent, since, until, ..self }),
        }
    }
}
