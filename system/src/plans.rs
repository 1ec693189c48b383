//! The files of large plans, which a stored description of the cluster leaves out.
//!
//! Each is named by its deployment's id. No id is used twice, so a file never changes.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use levada_proto::Plan;
use levada_proto::cluster::{Cluster, Deployment};

use crate::stored;

/// Writes the cluster's new large plans, calls `save_description`, and then removes all other
/// plans. So after a crash the description has its plans, whether it is the old one or the new.
pub fn save(
    dir: &Path,
    cluster: &Cluster,
    save_description: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let mut in_use = BTreeSet::new();
    for deployment in cluster.deployments.iter().filter(|it| it.plan.is_large()) {
        let path = path(dir, deployment);
        if !path.exists() {
            stored::save(&path, &*deployment.plan)?;
        }
        in_use.insert(path);
    }
    save_description()?;
    let files = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    // If a file cannot be removed, the next save tries again.
    files.filter(|path| !in_use.contains(path)).for_each(|path| _ = fs::remove_file(path));
    Ok(())
}

/// Reads the plans that the cluster is missing. One whose file is lost or damaged stays missing.
pub fn load(dir: &Path, cluster: &mut Cluster) {
    for deployment in cluster.deployments.iter_mut().filter(|it| it.plan.is_missing()) {
        let path = path(dir, deployment);
        match stored::load::<Plan>(&path) {
            Ok(Some(plan)) => Arc::make_mut(deployment).plan = plan.into(),
            // The file is removed, so that the next save writes it again.
            _ => _ = fs::remove_file(path),
        }
    }
}

fn path(dir: &Path, deployment: &Deployment) -> PathBuf {
    dir.join(format!("{}.json", deployment.id.0))
}
