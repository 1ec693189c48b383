//! Runs pip or uv, as an instance of its own.

use std::io;
use std::path::PathBuf;

use levada_runtime::{Exit, Kind, Launch, Network, Program, Runtime, ask_python, find_on_path};

use crate::output::{Output, Printer};

const INSTALLER_BYTES: u64 = 4 << 30;

/// The prefixes of the node's variables that say where packages come from. `SETTING_FILES` lists
/// the files that do.
const SETTINGS: [&str; 6] = ["PIP_", "UV_", "SSL_CERT_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"];
const SETTING_FILES: [&str; 3] =
    ["/etc/pip.conf", "/etc/uv/uv.toml", "/etc/ssl/certs/ca-certificates.crt"];

/// Describes the installer for the instances of `function`.
pub(super) async fn describe(
    runtime: &Runtime,
    function: &Launch,
    folder: PathBuf,
    instance_dir: PathBuf,
) -> Launch {
    let mut launch = Launch {
        name: "install".into(),
        program: Program::Python("install.py"),
        folder,
        instance_dir,
        env: Vec::new(),
        mounts: Vec::new(),
        has_pipes: false,
        memory_bytes: INSTALLER_BYTES,
        cpu: 1.0,
        disk_bytes: None,
        network: if function.network == Network::Host { Network::Host } else { Network::Outside },
        // A project in the folder is built where it lies.
        is_folder_read_only: false,
        ..function.clone()
    };
    if runtime.kind() == Kind::Containerd {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let is_setting = |name: &str| {
            !name.contains("CACHE")
                && SETTINGS.iter().any(|start| name.to_uppercase().starts_with(start))
        };
        launch.env = variables.filter(|(name, _)| is_setting(name)).collect();
        let named = launch
            .env
            .iter()
            .map(|(_, value)| value.as_str())
            .chain(SETTING_FILES)
            .map(PathBuf::from);
        let mut files: Vec<PathBuf> =
            named.filter(|path| path.is_absolute() && path.exists()).collect();
        files.sort();
        files.dedup_by(|later, earlier| later.starts_with(earlier));
        let pip = ask_python("import os, pip; print(os.path.dirname(pip.__file__))").await.ok();
        let tools = [
            (find_on_path("uv"), "/levada/tools/uv"),
            (pip.map(PathBuf::from), "/levada/tools/pip"),
        ];
        let tools = tools.into_iter().filter_map(|(from, at)| Some((from?, at.into())));
        launch.mounts = files.into_iter().map(|path| (path.clone(), path)).chain(tools).collect();
    }
    launch
}

pub(super) async fn run(runtime: &Runtime, launch: &Launch, printer: Printer) -> io::Result<()> {
    let (mut sandbox, pipe) = runtime.start(launch).await.map_err(io::Error::other)?;
    let (source, mut output) = (printer.name.clone(), Output::forward(pipe, printer));
    // A task waits, so that the installer is removed even if the caller gives up.
    let (wanted, given_up) = tokio::sync::oneshot::channel::<()>();
    let installing = tokio::spawn(async move {
        let exit = tokio::select! {
            exit = sandbox.exited() => exit,
            _ = given_up => Exit::Unknown,
        };
        sandbox.remove().await;
        exit
    });
    let exit = installing.await?;
    drop(wanted);
    output.finish().await;
    let said = output.tail().unwrap_or_default();
    let failed =
        || io::Error::other(format!("the installer of {source} {exit}:\n{}", said.trim_end()));
    (exit == Exit::Code(0)).then_some(()).ok_or_else(failed)
}
