//! Reads how long the threads of a process and its descendants have wanted a core.

use std::fs;
use std::path::Path;
use std::time::Duration;

use rustc_hash::FxHashMap;

/// The most threads that one reading looks at.
const MAX_THREADS: usize = 256;

#[derive(Default)]
pub(crate) struct Threads(FxHashMap<u32, Thread>);

#[derive(Clone, Copy, Default)]
struct Thread {
    /// Its time on a core and in the queue for one, with that of children that have ended.
    computing: Duration,
    is_runnable: bool,
}

impl Threads {
    /// Reads the threads of a process and of its descendants. It blocks.
    pub fn read(pid: u32) -> Self {
        let (mut threads, mut processes) = (FxHashMap::default(), vec![pid]);
        while let Some(pid) = processes.pop() {
            let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            for dir in entries.take(MAX_THREADS - threads.len()).map(|entry| entry.path()) {
                threads.extend(read_thread(&dir, pid));
                let children = fs::read_to_string(dir.join("children")).unwrap_or_default();
                processes.extend(children.split_whitespace().flat_map(str::parse::<u32>));
            }
        }
        Self(threads)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns for how much of the time since an earlier reading a core was wanted.
    pub fn computing_since(&self, earlier: &Self, elapsed: Duration) -> Duration {
        let since = |(id, thread): (&u32, &Thread)| {
            let before = earlier.0.get(id).copied().unwrap_or_default();
            // The kernel adds a thread's time in the queue only when it gets a core.
            match before.is_runnable && thread.is_runnable {
                true => elapsed,
                false => thread.computing.saturating_sub(before.computing),
            }
        };
        self.0.iter().map(since).sum::<Duration>().min(elapsed)
    }
}

fn read_thread(dir: &Path, pid: u32) -> Option<(u32, Thread)> {
    let id = dir.file_name()?.to_str()?.parse().ok()?;
    let stat = fs::read(dir.join("stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let fields = stat.rsplit_once(") ")?.1;
    // Every thread shows the whole process's ended children, in hundredths of a second.
    let ticks =
        fields.split(' ').skip(13).take(2).filter(|_| id == pid).flat_map(str::parse::<u64>);
    let schedule = fs::read_to_string(dir.join("schedstat")).unwrap_or_default();
    let nanoseconds = schedule.split(' ').take(2).flat_map(str::parse::<u64>).sum();
    let computing =
        Duration::from_nanos(nanoseconds) + Duration::from_millis(ticks.sum::<u64>() * 10);
    Some((id, Thread { computing, is_runnable: fields.starts_with('R') }))
}
