//! The last few values that were masked whole. A client that saves a value's files asks for them one
//! by one, and would otherwise have the value read and masked for each.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use levada_system::blocking;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::shown::Masked;

const MAX_VALUES: usize = 2;
/// How long a value is held after its last use.
const IDLE_TIME: Duration = Duration::from_secs(5);

/// The path of a value, and the cluster's revision, which changes when a secret does.
pub(super) type Key = (String, u64);

/// Each value with the time of its last use, the latest first.
#[derive(Default)]
pub(super) struct Recent(Mutex<VecDeque<(Key, Arc<Masked>, Instant)>>);

impl Recent {
    pub fn get(&self, key: &Key) -> Option<Arc<Masked>> {
        let mut values = self.0.lock();
        let index = values.iter().position(|(known, ..)| known == key)?;
        let (key, value, _) = values.remove(index)?;
        values.push_front((key, value.clone(), Instant::now()));
        Some(value)
    }

    pub async fn add(self: &Arc<Self>, key: Key, value: Arc<Masked>) {
        let dropped = {
            let mut values = self.0.lock();
            if values.is_empty() {
                tokio::spawn(self.clone().expire());
            }
            values.push_front((key, value, Instant::now()));
            (values.len() > MAX_VALUES).then(|| values.pop_back())
        };
        blocking(move || drop(dropped)).await;
    }

    /// Drops each value when it has been idle, and returns when none is left.
    async fn expire(self: Arc<Self>) {
        loop {
            let Some(used_at) = self.0.lock().back().map(|(.., at)| *at) else { return };
            sleep_until(used_at + IDLE_TIME).await;
            let dropped = self.0.lock().pop_back_if(|(.., at)| at.elapsed() >= IDLE_TIME);
            blocking(move || drop(dropped)).await;
        }
    }
}
