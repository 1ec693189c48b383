//! What holds for processes and containers alike, and what only processes do.

use std::process::Command;
use std::{env, fs};

use futures_util::FutureExt;
use levada_rig::Containerd;
use levada_runtime::{Exit, Runtime, sweep};
use tokio::io::AsyncReadExt;

use crate::fixture::{Fixture, HANG, assert_says, listen, read_to_end};

macro_rules! for_both_runtimes {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use super::*;

            #[tokio::test]
            async fn process() {
                $test(&Fixture::for_processes().await).await;
            }

            #[tokio::test]
            async fn container() {
                let Some(rig) = Containerd::start() else { return };
                $test(&Fixture::for_containers(&rig, "test").await).await;
                assert_eq!(rig.leftovers(), [""; 0]);
            }
        }
    )*};
}

for_both_runtimes!(reports_output_and_exit, ends_with_its_children, reaches_socket_and_tmpdir);

async fn reports_output_and_exit(fixture: &Fixture) {
    let script =
        "os.write(1, b'out '); os.write(2, b'err ' + sys.stdin.buffer.read()); sys.exit(3)";
    let (exit, output) = fixture.run("fails", script).await;
    let mut words: Vec<_> = output.split_whitespace().collect();
    words.sort();
    assert_eq!((exit, words), (Exit::Code(3), vec!["err", "out"]));
    assert_eq!(exit.to_string(), "exited with status 3");

    let script = "import ctypes, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
ctypes.string_at(0)";
    let (exit, output) = fixture.run("crashes", script).await;
    assert_eq!(exit.to_string(), "was killed by signal 11 (SIGSEGV)", "{output}");
}

async fn ends_with_its_children(fixture: &Fixture) {
    let child = "subprocess.Popen(['sleep', '600'])";
    let script = format!("signal.signal(signal.SIGTERM, signal.SIG_IGN); {child}; {HANG}");
    let (mut sandbox, output) = fixture.bring_up("hangs", &script).await;
    assert_eq!(sandbox.exited().now_or_never(), None);
    sandbox.remove().await;
    assert_eq!(read_to_end(output).await, "");

    assert_eq!(fixture.run("leaves-a-child", child).await, (Exit::Code(0), String::new()));
}

async fn reaches_socket_and_tmpdir(fixture: &Fixture) {
    let script = "link = socket.socket(socket.AF_UNIX)
link.connect(os.environ['LEVADA_SOCKET'])
link.sendall(b'hello')
open(os.environ['TMPDIR'] + '/note', 'w').write('kept')";
    for (n, dir) in
        ["short".into(), "dépôt à part ".repeat(10), "100% sure".into()].iter().enumerate()
    {
        let (mut launch, _) = fixture.launch(&format!("talks--{n}-"), script);
        launch.instance_dir = fixture.dir.path().join(dir);
        let listener = listen(&launch.instance_dir);
        assert_eq!(fixture.finish(&launch).await, (Exit::Code(0), String::new()));

        let mut heard = String::new();
        listener.accept().await.unwrap().0.read_to_string(&mut heard).await.unwrap();
        assert_eq!(heard, "hello");
        assert_eq!(fs::read_to_string(launch.instance_dir.join("tmp/note")).unwrap(), "kept");
    }
}

/// Runs `test` again in a process of its own, with `vars` set. True in that process.
fn has_environment(test: &str, vars: &[(&str, &str)]) -> bool {
    if vars.iter().all(|(name, value)| env::var(name).as_deref() == Ok(value)) {
        return true;
    }
    let mut again = Command::new(env::current_exe().unwrap());
    let output = again.args(["--exact", test]).envs(vars.iter().copied()).output().unwrap();
    assert_says(String::from_utf8_lossy(&output.stdout), &["ok. 1 passed"]);
    false
}

#[tokio::test]
async fn a_process_inherits_all_but_the_token() {
    let vars = [("LEVADA_TOKEN", "secret"), ("COLOUR", "green")];
    if has_environment("both::a_process_inherits_all_but_the_token", &vars) {
        let script =
            "print(os.getenv('LEVADA_TOKEN'), os.getenv('COLOUR'), os.getpgrp() == os.getpid())";
        assert_eq!(Fixture::for_processes().await.run("env", script).await.1, "None green True\n");
    }
}

#[tokio::test]
async fn a_missing_python_is_explained() {
    if has_environment("both::a_missing_python_is_explained", &[("PATH", "/nonexistent")]) {
        let fixture = Fixture::for_processes().await;
        let error = fixture.runtime.start(&fixture.launch("none", "").0).await.err().unwrap();
        assert_says(error, &["`python3` on PATH", "install Python"]);
    }
}

#[tokio::test]
async fn every_future_can_be_spawned() {
    let fixture = Fixture::for_processes().await;
    let spawned = tokio::spawn(async move {
        let runtime = Runtime::connect(fixture.options.clone()).await.unwrap();
        let (mut launch, _listener) = fixture.launch("spawned", "");
        launch.folder =
            runtime.stage(&launch.folder, &fixture.dir.path().join("copy")).await.unwrap();
        assert_eq!(launch.folder, launch.sdk_dir);
        assert_eq!(fixture.finish(&launch).await.0, Exit::Code(0));
        sweep(&fixture.options).await.unwrap();
    });
    spawned.await.unwrap();
}
