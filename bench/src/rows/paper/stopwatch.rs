//! Has each stand-in time itself, as FaaSFlow's functions do.

use std::collections::HashMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tempfile::NamedTempFile;

use super::subject::{Subject, each_call};
use super::tasks::{self, Task};
use crate::rig::{Variant, folder};

pub struct Stopwatch(NamedTempFile);

impl Stopwatch {
    pub fn attach(subject: &mut Subject) -> Result<Self> {
        let log = NamedTempFile::new_in("/dev/shm")?;
        subject.folder = Variant::of(subject.folder.path(), |file| {
            file["functions"]["stand_in"] =
                json!({"handler": "timed.run", "env": {"TIMES": log.path()}});
            each_call(file, &|step| step["with"]["step"] = step["id"].clone());
        })?;
        fs::copy(folder("timed/timed.py"), folder(subject.folder.path()).join("timed.py"))?;
        Ok(Self(log))
    }

    /// The execution time along the critical path of the one run since this was last asked.
    pub fn critical_ms(&self, tasks: &[Task]) -> Result<f64> {
        let lines = fs::read_to_string(&self.0)?;
        self.0.as_file().set_len(0)?;
        let mut times: HashMap<&str, Vec<f64>> = HashMap::new();
        for (step, seconds) in lines.lines().filter_map(|line| line.split_once(' ')) {
            times.entry(step).or_default().push(seconds.parse()?);
        }
        let timed = |task: &Task| {
            let seconds = times.get_mut(&*task.step).and_then(Vec::pop);
            Ok(Task {
                seconds: seconds.with_context(|| format!("{} did not run", task.step))?,
                ..task.clone()
            })
        };
        let timed = tasks.iter().map(timed).collect::<Result<Vec<_>>>()?;
        ensure!(times.values().all(Vec::is_empty), "more calls ran than should have: {times:?}");
        Ok(tasks::critical_seconds(&timed) * 1e3)
    }
}
