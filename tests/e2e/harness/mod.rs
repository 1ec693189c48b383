mod api;
mod books;
mod browser;
mod cluster;
mod daemon;
mod database;
mod front;
mod machine;
mod proxy;
mod user;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use api::Api;
pub use books::Books;
pub use browser::Browser;
pub use cluster::{Cluster, under_load};
pub use daemon::Daemon;
pub use database::own_address;
pub use front::Front;
pub use machine::Machine;
pub use proxy::FlakyProxy;
pub use user::{Finish, User};

pub const TOKEN: &str = "the-token-of-these-tests";

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().to_owned()
}

/// Returns a folder of the corpus: other projects' files, in `LEVADA_CORPUS` or beside the
/// repository. A plain clone has none, so its absence is no failure even in CI.
pub fn corpus(part: &str) -> Option<PathBuf> {
    let named = std::env::var_os("LEVADA_CORPUS").map(PathBuf::from);
    let folder = named.clone().unwrap_or(repository().join("../shared/corpus")).join(part);
    if !folder.is_dir() {
        assert!(named.is_none(), "LEVADA_CORPUS has no folder `{part}`");
        println!("skipped: the corpus of {part} is not here");
    }
    folder.is_dir().then_some(folder)
}

/// A program of the workspace, by its path beside `levada`. Cargo builds only that for these tests.
pub fn built(program: &str) -> PathBuf {
    static BUILD: std::sync::Once = std::sync::Once::new();
    BUILD.call_once(|| {
        let mut cargo = std::process::Command::new(env!("CARGO"));
        // Those that Cargo gave this test would look like changes to build scripts.
        let is_ours =
            |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        std::env::vars()
            .map(|(name, _)| name)
            .filter(is_ours)
            .for_each(|name| _ = cargo.env_remove(name));
        cargo
            .args(["build", "--workspace", "--locked", "--examples", "--bin", "polyglot"])
            .current_dir(repository())
            .ends_with(0);
    });
    Path::new(env!("CARGO_BIN_EXE_levada")).with_file_name(program)
}

/// With the runtime's name.
pub fn in_both_runtimes(test: impl Fn(&User, &str)) {
    test(&User::new(), "process");
    if let Some(containerd) = levada_rig::Containerd::start_online() {
        test(&User::with(&containerd), "containerd");
    }
}

/// Polls until there is something. The limit only keeps a broken test from hanging.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn assert_says(text: &str, pieces: &[&str]) {
    for piece in pieces {
        assert!(text.contains(piece), "expected {piece:?} in:\n{text}");
    }
}

/// A figure from `/proc/PID/status`.
pub fn status_kib(pid: i32, name: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .split_once(&format!("{name}:"))
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

/// The first block of this language under a heading of the manual, with its data folders moved to
/// the test's own.
pub fn documented(page: &str, heading: &str, language: &str) -> String {
    let text = std::fs::read_to_string(repository().join("docs").join(page)).unwrap();
    let block = text
        .split_once(&format!("# {heading}\n"))
        .unwrap()
        .1
        .split_once(&format!("```{language}\n"));
    block.unwrap().1.split_once("```").unwrap().0.replace("/var/lib/levada-", "")
}

/// False, after saying so, if `python3` cannot import these modules, which commas separate.
pub fn has_modules(names: &str) -> bool {
    let mut python = std::process::Command::new("python3");
    let found = python.args(["-c", &format!("import {names}")]).output().unwrap().status.success();
    if !found {
        levada_rig::skip(&format!("`python3` lacks one of {names}"));
    }
    found
}

/// False, after saying so, if the program is not installed.
pub fn has_program(name: &str) -> bool {
    let found = std::env::split_paths(&std::env::var_os("PATH").unwrap())
        .any(|dir| dir.join(name).exists());
    if !found {
        levada_rig::skip(&format!("`{name}` is not installed"));
    }
    found
}

/// Runs a test with a network and mounts of its own, which all that it starts shares. Skips without root.
pub fn isolated(test: impl FnOnce() + Send) {
    use rustix::thread::{UnshareFlags, unshare_unsafe};
    if !rustix::process::geteuid().is_root() {
        return levada_rig::skip("namespaces need root");
    }
    let apart = || {
        // SAFETY: only a table of descriptors that is unshared can harm other threads.
        #[allow(unsafe_code)]
        unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWNS) }.unwrap();
        std::process::Command::new("sh")
            .args(["-ec", "mount --make-rprivate /; ip link set lo up"])
            .ends_with(0);
        test();
    };
    std::thread::scope(|scope| _ = scope.spawn(apart));
}
