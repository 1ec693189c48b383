//! The secrets that this node's instances have needed. They are asked of the controller, and kept
//! sealed, so that instances can start while that is down.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use levada_api::ClusterView;
use levada_proto::Failure;
use levada_system::{Sealer, blocking, stored};
use parking_lot::Mutex;

use crate::control::ControllerHandle;

const RETRY_DELAY: Duration = Duration::from_millis(250);
/// To hide anything shorter would spoil more text than it saves.
const SHORTEST_HIDDEN: usize = 4;

/// By name: its revision, and its sealed value.
type Kept = BTreeMap<String, (u64, String)>;

pub(crate) struct Secrets {
    controller: ControllerHandle,
    cluster: ClusterView,
    sealer: Sealer,
    kept: Mutex<Kept>,
    file: Option<tokio::sync::Mutex<PathBuf>>,
}

impl Secrets {
    /// `key` is the node's own.
    pub fn open(
        file: Option<PathBuf>,
        key: &[u8],
        controller: ControllerHandle,
        cluster: ClusterView,
    ) -> io::Result<Arc<Self>> {
        let kept: Option<Kept> = file.as_deref().map(stored::load).transpose()?.flatten();
        let (sealer, kept) = (Sealer::new(key), kept.unwrap_or_default().into());
        let secrets =
            Arc::new(Self { controller, cluster, sealer, kept, file: file.map(Into::into) });
        tokio::spawn(secrets.clone().follow_changes());
        Ok(secrets)
    }

    /// Changes when any of them is set or deleted.
    pub fn revisions(&self, names: &[String]) -> Vec<Option<u64>> {
        names.iter().map(|name| self.revision(name)).collect()
    }

    /// Waits for the controller, if it must.
    pub async fn get(&self, name: &str) -> io::Result<String> {
        loop {
            let unset = || {
                io::Error::other(format!(
                    "the secret {name} is not set; `levada secret set {name}` sets it, or under `levada run` a variable of that name"
                ))
            };
            let wanted = self.revision(name).ok_or_else(unset)?;
            // A later one is either news that is on its way here, or undone by a restored backup.
            let heard = self.cluster.borrow().revision;
            let is_current = |(revision, _): &(u64, _)| *revision == wanted || *revision > heard;
            let kept = self.kept.lock().get(name).cloned().filter(is_current);
            if let Some(value) = kept.and_then(|(_, sealed)| self.sealer.open(name, &sealed)) {
                return Ok(value);
            }
            match self.controller.fetch_secret(name).await {
                Ok(found) => {
                    let (revision, value) = found.ok_or_else(unset)?;
                    self.kept
                        .lock()
                        .insert(name.to_owned(), (revision, self.sealer.seal(name, &value)));
                    self.save().await;
                    return Ok(value);
                }
                Err(_) => tokio::time::sleep(RETRY_DELAY).await,
            }
        }
    }

    fn revision(&self, name: &str) -> Option<u64> {
        Some(self.cluster.borrow().secrets.get(name)?.revision)
    }

    async fn follow_changes(self: Arc<Self>) {
        let mut cluster = self.cluster.clone();
        while cluster.changed().await.is_ok() {
            let kept: Vec<_> = self
                .kept
                .lock()
                .iter()
                .map(|(name, (revision, _))| (name.clone(), *revision))
                .collect();
            for (name, _) in
                kept.iter().filter(|(name, revision)| self.revision(name) != Some(*revision))
            {
                if self.get(name).await.is_err() {
                    self.kept.lock().remove(name);
                    self.save().await;
                }
            }
        }
    }

    async fn save(&self) {
        let Some(file) = &self.file else { return };
        let turn = file.lock().await;
        let (path, kept) = (turn.clone(), self.kept.lock().clone());
        if let Err(error) = blocking(move || stored::save(&path, &kept)).await {
            tracing::warn!("secrets will be asked for again after a restart: {error}");
        }
    }
}

/// Hides an instance's secrets in what it prints and raises.
#[derive(Clone, Default)]
pub(crate) struct Mask(Arc<[String]>);

impl Mask {
    /// Line by line, as that is how logs pass.
    pub fn new<'a>(values: impl Iterator<Item = &'a String>) -> Self {
        let lines = values.flat_map(|value| value.lines()).map(str::trim);
        let mut hidden: Vec<String> =
            lines.filter(|line| line.len() >= SHORTEST_HIDDEN).map(Into::into).collect();
        hidden.sort_by_key(|line| std::cmp::Reverse(line.len()));
        Self(hidden.into())
    }

    pub fn failure(&self, mut failure: Box<Failure>) -> Box<Failure> {
        for text in failure.types.iter_mut().chain([&mut failure.message]).chain(&mut failure.trace)
        {
            *text = self.text(std::mem::take(text));
        }
        failure
    }

    /// Where to break a line that has not ended, so that no secret is cut in two.
    pub fn safe_break(&self, line: &[u8]) -> usize {
        let place = line.len().saturating_sub(self.0.first().map_or(0, String::len));
        let end_if_cut = |hidden: &String| {
            let mut starts = place.saturating_sub(hidden.len() - 1)..place;
            Some(starts.rfind(|at| line[*at..].starts_with(hidden.as_bytes()))? + hidden.len())
        };
        self.0.iter().filter_map(end_if_cut).max().unwrap_or(place)
    }

    pub fn text(&self, text: String) -> String {
        self.0.iter().fold(text, |text, hidden| text.replace(hidden, "***"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_break_in_a_line_lets_a_secret_through() {
        let mask = Mask::new(["sesame", "abab"].map(String::from).iter());
        let line = "one sesame two abab sesamesesame three";
        for read in 0..=line.len() {
            let (first, rest) = line.split_at(mask.safe_break(&line.as_bytes()[..read]));
            let whole = mask.text(first.into()) + &mask.text(rest.into());
            assert_eq!(whole, "one *** two *** ****** three", "after {read} bytes");
        }
    }
}
