//! A process, alone in a new cgroup, that obeys `worker.py`'s orders.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::cgroup::Cgroup;

pub struct Worker {
    pub cgroup: Cgroup,
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Worker {
    pub fn start() -> Self {
        let mut python = Command::new("python3");
        python.args(["-c", include_str!("worker.py")]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = python.spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        let mut worker = Self { cgroup: Cgroup::new(), child, answers };
        // Moved once it is up, so that the cgroup's peak owes nothing to Python's start.
        worker.run("free");
        fs::write(worker.cgroup.procs(), worker.child.id().to_string()).unwrap();
        worker
    }

    pub fn run(&mut self, orders: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{orders}").unwrap();
        let answer_bytes = self.answers.read_line(&mut String::new()).unwrap();
        assert!(answer_bytes > 0, "the worker died of `{orders}`");
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}
