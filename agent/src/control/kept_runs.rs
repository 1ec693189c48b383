//! Tells the controller which runs a node's removal would lose, or a secret's deletion would break.

use std::collections::BTreeMap;

use levada_home::{Filter, Run, Status};
use levada_proto::Durability;
use levada_proto::control::KeptRuns;

use super::VersionsHandle;
use crate::home::Home;

/// Counts the runs of this home that are unfinished or can be redriven.
pub(super) fn all(home: &Home) -> KeptRuns {
    count(list(home))
}

/// Counts those of them whose version lists the secret.
pub(super) async fn with_secret(home: &Home, versions: &VersionsHandle, secret: &str) -> KeptRuns {
    let mut runs = list(home);
    let mut lists_secret = BTreeMap::new();
    for run in &runs {
        if !lists_secret.contains_key(&run.head.version) {
            // A version that will never load cannot use the secret either.
            let is_listed = versions.load(&run.head.version).await.is_ok_and(|version| {
                let functions = version.workflow.functions.iter();
                functions.flat_map(|function| &function.secrets).any(|name| name == secret)
            });
            lists_secret.insert(run.head.version.clone(), is_listed);
        }
    }
    runs.retain(|run| lists_secret[&run.head.version]);
    count(runs)
}

fn list(home: &Home) -> Vec<Run> {
    [Status::Queued, Status::Running, Status::Failed, Status::Cancelled]
        .into_iter()
        .map(|status| Filter { status: Some(status), ..Filter::default() })
        .flat_map(|filter| home.list(&filter, usize::MAX))
        .filter(|run| run.head.ended.is_none() || run.head.durability != Durability::None)
        .collect()
}

fn count(runs: Vec<Run>) -> KeptRuns {
    let mut kept = KeptRuns::default();
    for run in runs {
        match run.head.ended {
            None => kept.unfinished.add(run.id),
            Some(_) => kept.redrivable.add(run.id),
        }
    }
    kept
}
