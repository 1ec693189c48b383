//! The threads on which the shards are driven. The first is the agent's main thread.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use prometheus::Gauge;
use tokio::runtime::{Builder, Handle};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::Driver;
use super::effects::{Effects, Outlets};
use crate::host;
use crate::observe::Pauses;
use crate::shards::{Opened, Shards};

/// As much as the main thread has, so that the deepest expression fits on each.
const STACK_BYTES: usize = 8 << 20;

/// Dropping it ends the threads. That must come last, as a task that the whole agent needs may have
/// been spawned on any of them.
pub(crate) struct Threads {
    /// Each thread's runtime, and what its drivers notify of each event of a run.
    runtimes: Vec<(Handle, Arc<Notify>)>,
    others: Vec<JoinHandle<()>>,
    ending: CancellationToken,
}

impl Threads {
    /// Starts all but the first of `count` threads. The gauge shows the longest pause of any.
    pub fn start(count: usize, longest_pause: Gauge) -> io::Result<Self> {
        let runtimes = vec![(Handle::current(), Arc::default())];
        let mut threads = Self { runtimes, others: Vec::new(), ending: CancellationToken::new() };
        for number in 1..count {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            threads.runtimes.push((runtime.handle().clone(), Arc::default()));
            let ending = threads.ending.clone();
            let thread = std::thread::Builder::new().name(format!("shard-{number}"));
            threads.others.push(thread.stack_size(STACK_BYTES).spawn(move || {
                host::raise_priority();
                runtime.block_on(ending.cancelled());
            })?);
        }
        let pauses = Pauses::new(longest_pause, count);
        for (number, (runtime, activity)) in threads.runtimes.iter().enumerate() {
            runtime.spawn(pauses.clone().watch(number, activity.clone()));
        }
        Ok(threads)
    }

    /// Drives each shard as it is opened. Ends after `Input::Stop`, once every instance is gone.
    pub fn drive(
        &self,
        shards: Shards,
        mut opened: Opened,
        outlets: Outlets,
    ) -> impl Future<Output = ()> + use<> {
        let (runtimes, outlets) = (self.runtimes.clone(), Arc::new(outlets));
        async move {
            let mut drivers = JoinSet::new();
            loop {
                let (shard, inbox) = tokio::select! {
                    Some(opened) = opened.recv() => opened,
                    Some(_) = drivers.join_next() => return drivers.shutdown().await,
                };
                let (runtime, activity) = &runtimes[shard.id().index() % runtimes.len()];
                let effects = Effects::new(outlets.clone(), shards.clone(), shard.id());
                drivers
                    .spawn_on(Driver::new(shard, inbox, effects, activity.clone()).run(), runtime);
            }
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.ending.cancel();
        self.others.drain(..).for_each(|thread| _ = thread.join());
    }
}
