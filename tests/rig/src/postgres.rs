//! A private PostgreSQL server, from Debian's package `postgresql`.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::port::Port;
use crate::program::{self, Server};

/// The server refuses to run as root.
const NOBODY: u32 = 65534;

/// Closing stdin stops the server as a crash would: with no checkpoint, and no word to its standby.
const SCRIPT: &str = r#"
"$PROGRAMS/postgres" -D "$1/data" -k "$1" -h "$HOST" -p "$PORT" &
read _
kill -QUIT $!
wait
"#;

pub struct Postgres {
    server: Option<Server>,
    pub address: SocketAddr,
    programs: PathBuf,
    dir: TempDir,
    /// Keeps its port while it is stopped.
    _port: Option<Port>,
}

impl Postgres {
    pub const PASSWORD: &str = "open-sesame";

    /// Starts a server on a free port of loopback. Returns None, after saying so, if there is no
    /// PostgreSQL.
    pub fn start() -> Option<Self> {
        let port = Port::reserve();
        let mut postgres = Self::start_at(port.address)?;
        postgres._port = Some(port);
        Some(postgres)
    }

    /// Starts a server with default settings. Its database `levada` belongs to a plain user of that
    /// name, who needs a password.
    pub fn start_at(address: SocketAddr) -> Option<Self> {
        let releases = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let programs = releases.map(|release| release.path().join("bin"));
        let Some(programs) = programs.filter(|dir| dir.join("initdb").exists()).max() else {
            crate::skip("PostgreSQL is not installed");
            return None;
        };
        let mut postgres = Self::empty(programs, address);
        let options = "-D data -U postgres -E UTF8 --no-locale --no-sync --no-instructions";
        program::run(postgres.command("initdb").args(options.split(' '))).unwrap();
        let access = "local all all trust\nhost all levada all scram-sha-256\nhost replication all all trust\n";
        postgres.write("pg_hba.conf", access);
        postgres.restart();
        postgres.psql("postgres", &format!("create user levada password '{}'", Self::PASSWORD));
        postgres.psql("postgres", "create database levada owner levada");
        Some(postgres)
    }

    /// Starts a standby of this server, in the caller's network.
    pub fn start_standby(&self, address: SocketAddr) -> Self {
        let mut standby = self.copy(address, "-R");
        standby.restart();
        standby
    }

    /// Returns a server that is not running, with a copy of the data as it is now.
    pub fn back_up(&self) -> Self {
        self.copy(self.address, "--no-manifest")
    }

    /// Makes commits wait for a standby. Later standbys inherit that.
    pub fn wait_for_standbys(&self) {
        self.set("synchronous_standby_names", "*");
    }

    pub fn set(&self, name: &str, value: &str) {
        self.psql("postgres", &format!("alter system set {name} = '{value}'"));
        self.psql("postgres", "select pg_reload_conf()");
    }

    pub fn promote(&self) {
        self.psql("postgres", "select pg_promote()");
    }

    pub fn crash(&mut self) {
        self.server = None;
    }

    /// Starts the server in the caller's network, after a crash if it is running.
    pub fn restart(&mut self) {
        self.crash();
        let dir = self.dir.path();
        _ = fs::remove_file(dir.join("log"));
        let mut shell = self.as_owner("sh");
        shell.env("PROGRAMS", &self.programs).env("HOST", self.address.ip().to_string());
        shell.env("PORT", self.address.port().to_string());
        let server = self.server.insert(Server::start(shell, SCRIPT, dir).unwrap());
        server.wait_for(dir, |log| log.contains("is ready to accept").then_some(())).unwrap();
    }

    /// Returns a URL that names these servers.
    pub fn url_of(servers: &[SocketAddr]) -> String {
        let hosts: Vec<String> = servers.iter().map(ToString::to_string).collect();
        format!("postgres://levada:{}@{}/levada", Self::PASSWORD, hosts.join(","))
    }

    pub fn url(&self) -> String {
        Self::url_of(&[self.address])
    }

    /// Returns a URL of its Unix socket, which works from any network namespace.
    pub fn socket_url(&self) -> String {
        let (folder, port) = (self.dir.path().display(), self.address.port());
        format!("postgresql://levada@/levada?host={folder}&port={port}")
    }

    /// Runs SQL in the database `levada` as the superuser, and returns the bare rows.
    pub fn query(&self, sql: &str) -> String {
        self.psql("levada", sql)
    }

    /// Puts a file in the data folder that only the server may read.
    pub fn write(&self, name: &str, contents: &str) {
        let path = self.dir.path().join("data").join(name);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        give_away(&path);
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap_or_default()
    }

    fn empty(programs: PathBuf, address: SocketAddr) -> Self {
        let dir = TempDir::with_prefix("levada-postgres-").unwrap();
        give_away(dir.path());
        Self { server: None, address, programs, dir, _port: None }
    }

    fn copy(&self, address: SocketAddr, option: &str) -> Self {
        let copy = Self::empty(self.programs.clone(), address);
        let mut backup = copy.command("pg_basebackup");
        backup.args(["-D", "data", "-U", "postgres", "--checkpoint=fast", "--no-sync", option]);
        backup.args(["-h", &self.address.ip().to_string(), "-p", &self.address.port().to_string()]);
        program::run(&mut backup).unwrap();
        copy
    }

    fn psql(&self, database: &str, sql: &str) -> String {
        let mut psql = self.command("psql");
        psql.args(["-XqAt", "-U", "postgres", "-p", &self.address.port().to_string(), "-h"]);
        program::run(psql.arg(self.dir.path()).args(["-c", sql, database]))
            .unwrap()
            .trim_end()
            .to_owned()
    }

    fn command(&self, program: &str) -> Command {
        self.as_owner(self.programs.join(program))
    }

    fn as_owner(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.dir.path()).env("HOME", self.dir.path()).env("LC_ALL", "C");
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

fn give_away(path: &Path) {
    if rustix::process::geteuid().is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}
