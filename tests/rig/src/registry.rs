//! Debian's `docker-registry`, on a loopback port that the kernel picks.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Context;
use serde_json::json;
use tempfile::TempDir;

use crate::program::Server;

const SCRIPT: &str = r#"
setpriv --pdeathsig KILL docker-registry serve "$1/config.yml" &
registry=$!
read -r _
kill -KILL $registry
wait
rm -rf "$1"
"#;

/// The password file. It has `user`, with the password `sesame`.
const USERS: &str = "user:$2b$04$abcdefghijklmnopqrstuuinwY/tkBVrn3xrxQI/TgnMHhkvl85RW\n";

pub(crate) struct Registry {
    /// The registry's host and port.
    pub(crate) host: String,
    _server: Server,
    dir: TempDir,
}

impl Registry {
    pub(crate) fn serve(storage: &Path, is_private: bool) -> anyhow::Result<Registry> {
        let dir = TempDir::with_prefix("levada-registry-")?;
        let mut config = json!({
            "version": "0.1",
            "http": { "addr": "127.0.0.1:0" },
            "storage": { "filesystem": { "rootdirectory": storage } },
        });
        if is_private {
            fs::write(dir.path().join("users"), USERS)?;
            config["auth"] =
                json!({ "htpasswd": { "realm": "rig", "path": dir.path().join("users") } });
        }
        fs::write(dir.path().join("config.yml"), config.to_string())?;
        let mut server = Server::start(Command::new("sh"), SCRIPT, dir.path())?;
        let host = server.wait_for(dir.path(), |log| {
            Some(log.split_once("listening on ")?.1.split_once('"')?.0.to_owned())
        });
        Ok(Registry { host: host.context("starting docker-registry")?, _server: server, dir })
    }

    pub(crate) fn log(&self) -> std::io::Result<String> {
        fs::read_to_string(self.dir.path().join("log"))
    }

    /// Lists the path of each GET in the access log.
    pub(crate) fn requests(&self) -> anyhow::Result<Vec<String>> {
        let log = self.log()?;
        let path = |line: &str| Some(line.split_once("] \"GET ")?.1.split_once(' ')?.0.to_owned());
        Ok(log.lines().filter_map(path).collect())
    }
}
