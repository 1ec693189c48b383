//! Tells the controller which runs a node's removal would lose, or a secret's deletion would break.

use std::collections::BTreeSet;

use levada_proto::control::KeptRuns;

use crate::home::Home;
use crate::versions::VersionsHandle;

/// Counts the runs of this home that are unfinished or can be redriven.
pub(super) fn all(home: &Home) -> KeptRuns {
    home.kept_runs(|_| true)
}

/// Counts the unfinished or redrivable runs whose version lists the secret.
pub(super) async fn with_secret(home: &Home, versions: &VersionsHandle, secret: &str) -> KeptRuns {
    let mut listing = BTreeSet::new();
    for id in home.kept_versions() {
        // A version that will never load cannot use the secret either.
        let is_listed = versions.load(&id).await.is_ok_and(|version| {
            let functions = version.workflow.functions.iter();
            functions.flat_map(|function| &function.secrets).any(|name| name == secret)
        });
        listing.extend(is_listed.then_some(id));
    }
    home.kept_runs(|version| listing.contains(version))
}
