//! The task that fires schedules, and the changes that requests make to its timetables.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::schedules::Schedules;
use super::timetables::Tables;

/// How often the schedules are looked at while a firing waits. Otherwise it is once a second.
const BACKLOG_POLL: Duration = Duration::from_millis(50);
/// How long a change waits for the task, which may itself be waiting for the database.
const PATIENCE: Duration = Duration::from_secs(10);

/// It is empty on a node that keeps nothing on disk, and so fires no schedule.
#[derive(Clone, Default)]
pub(crate) struct SchedulesHandle(Option<Arc<Mutex<Schedules>>>);

impl SchedulesHandle {
    pub fn start(schedules: Schedules) -> Self {
        let schedules = Arc::new(Mutex::new(schedules));
        tokio::spawn(fire_forever(schedules.clone()));
        Self(Some(schedules))
    }

    /// Changes a workflow's timetables, and returns once they are saved. The future must be polled
    /// to its end.
    pub async fn change<T>(
        &self,
        workflow: &str,
        change: impl FnOnce(&mut Tables) -> T,
    ) -> io::Result<T> {
        let schedules =
            self.0.as_ref().ok_or_else(|| io::Error::other("this node fires no schedules"))?;
        let busy = |_| io::Error::other("its schedules are held up; try again");
        timeout(PATIENCE, schedules.lock()).await.map_err(busy)?.change(workflow, change).await
    }
}

async fn fire_forever(schedules: Arc<Mutex<Schedules>>) {
    loop {
        let is_behind = schedules.lock().await.look().await;
        let into_second =
            SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_nanos();
        let rest = Duration::from_secs(1) - Duration::from_nanos(into_second.into());
        sleep(if is_behind { rest.min(BACKLOG_POLL) } else { rest }).await;
    }
}
