//! What this host lets an agent do.

use levada_runtime::{Kind, Options, Runtime};

/// What works, or why it does not and what happens then.
pub type Finding = Result<String, String>;

pub async fn examine() -> Vec<(&'static str, Finding)> {
    let python = tokio::process::Command::new("python3").arg("--version").output().await;
    let python = python.map(|said| String::from_utf8_lossy(&said.stdout).trim().to_owned());
    let containerd = Options::from_env(Kind::Containerd, "doctor".to_owned());
    let address = containerd.containerd_address.display().to_string();
    let containerd = Runtime::connect(containerd).await.map(|_| format!("at {address}"));
    let cgroups = levada_runtime::process_cgroups();
    let probes = levada_probes::Probes::load().map(drop);
    let measuring = match (probes, cgroups.is_ok() || containerd.is_ok()) {
        (Ok(()), true) => Ok("memory is measured with eBPF".to_owned()),
        (Err(why), true) => Err(format!("{why}; memory is read from cgroup files")),
        (Ok(()), false) => Err("instances have no cgroups; memory is read from procfs".to_owned()),
        (Err(why), false) => {
            Err(format!("{why}; memory is read from procfs, and none is reclaimed"))
        }
    };
    let io_uring = tokio_uring::uring_builder().build(1).map(|_| "in use".to_owned());
    vec![
        (
            "python",
            python
                .map_err(|why| format!("cannot run python3: {why}; the process runtime needs it")),
        ),
        ("containerd", containerd.map_err(|why| why.to_string())),
        ("cgroups", cgroups),
        ("probes", measuring),
        ("io_uring", io_uring.map_err(|why| format!("{why}; threads do its work"))),
    ]
}
