//! Names in a container. The agent relays its DNS queries, since the host's name servers may be on
//! addresses that are out of its reach, such as systemd-resolved's.

use std::fs::{self, Permissions};
use std::io;
use std::net::{self, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use levada_system::blocking;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);
const PORT: u16 = 53;
const SETTINGS: &str = "/etc/resolv.conf";
const HOSTS: &str = "/etc/hosts";
/// The most queries of one container that are under way, over each of UDP and TCP. More wait.
const MAX_QUERIES: usize = 64;
const MAX_QUERY_BYTES: usize = 4096;
const SERVER_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
/// The codes of answers after which the next server is asked: SERVFAIL and REFUSED.
const FAILURES: [u8; 2] = [2, 5];

/// The sockets at which a container's queries arrive.
pub(super) struct Relay(net::UdpSocket, net::TcpListener);

impl Relay {
    /// Binds the sockets in this thread's namespace.
    pub fn bind() -> io::Result<Self> {
        let address = (ADDRESS, PORT);
        let (udp, tcp) = (net::UdpSocket::bind(address)?, net::TcpListener::bind(address)?);
        udp.set_nonblocking(true)?;
        tcp.set_nonblocking(true)?;
        Ok(Self(udp, tcp))
    }

    /// Relays until the result is dropped.
    pub fn start(self) -> io::Result<JoinSet<()>> {
        let mut tasks = JoinSet::new();
        tasks.spawn(relay_datagrams(UdpSocket::from_std(self.0)?.into()));
        tasks.spawn(relay_streams(TcpListener::from_std(self.1)?));
        Ok(tasks)
    }
}

/// Writes a container's `resolv.conf` and `hosts` to `dir`, and returns each with its path there.
/// Blocks.
pub(crate) fn write_settings(dir: &Path, host_name: &str) -> io::Result<Vec<(PathBuf, PathBuf)>> {
    let own = read(SETTINGS);
    let others = own.lines().filter(|line| server_in(line).is_none());
    let settings = format!("nameserver {ADDRESS}\n{}\n", Vec::from_iter(others).join("\n"));
    let hosts = format!("{}\n127.0.1.1 {host_name}\n", read(HOSTS));
    let write = |(name, at, text): (&str, &str, String)| {
        let path = dir.join(name);
        fs::write(&path, text)?;
        fs::set_permissions(&path, Permissions::from_mode(0o644)).map(|()| (path, at.into()))
    };
    [("resolv.conf", SETTINGS, settings), ("hosts", HOSTS, hosts)].into_iter().map(write).collect()
}

async fn relay_datagrams(socket: Arc<UdpSocket>) {
    let (mut queries, mut buffer) = (JoinSet::new(), vec![0; MAX_QUERY_BYTES]);
    loop {
        let received = tokio::select! {
            received = socket.recv_from(&mut buffer), if queries.len() < MAX_QUERIES => received,
            Some(_) = queries.join_next() => continue,
        };
        let Ok((length, client)) = received else { continue };
        let (socket, query) = (socket.clone(), buffer[..length].to_vec());
        queries.spawn(async move {
            if let Some(answer) = resolve(&query).await {
                _ = socket.send_to(&answer, client).await;
            }
        });
    }
}

/// Asks the host's name servers in turn.
async fn resolve(query: &[u8]) -> Option<Vec<u8>> {
    let mut last = None;
    for server in blocking(servers).await {
        let Ok(Ok(answer)) = timeout(SERVER_TIMEOUT, ask(server, query)).await else { continue };
        if answer.get(3).is_some_and(|flags| !FAILURES.contains(&(flags & 0xf))) {
            return Some(answer);
        }
        last = Some(answer);
    }
    last
}

async fn ask(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let socket = match server {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?,
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).await?,
    };
    socket.connect(server).await?;
    socket.send(query).await?;
    let mut answer = Vec::with_capacity(u16::MAX.into());
    socket.recv_buf(&mut answer).await.map(|_| answer)
}

async fn relay_streams(listener: TcpListener) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_QUERIES => accepted,
            Some(_) = connections.join_next() => continue,
        };
        let Ok((mut client, _)) = accepted else {
            // The process is out of descriptors for now.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.spawn(timeout(CONNECTION_TIMEOUT, async move {
            for server in blocking(servers).await {
                if let Ok(Ok(mut server)) =
                    timeout(SERVER_TIMEOUT, TcpStream::connect(server)).await
                {
                    _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
                    break;
                }
            }
        }));
    }
}

/// Returns the host's name servers as they are now. Blocks.
fn servers() -> Vec<SocketAddr> {
    let settings = read(SETTINGS);
    let address = |name: &str| (name, PORT).to_socket_addrs().ok()?.next();
    let listed = Vec::from_iter(settings.lines().filter_map(server_in).filter_map(address));
    // With none listed, the C library asks the host itself.
    if listed.is_empty() { vec![(Ipv4Addr::LOCALHOST, PORT).into()] } else { listed }
}

fn server_in(line: &str) -> Option<&str> {
    line.strip_prefix("nameserver")?.split_whitespace().next()
}

fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
