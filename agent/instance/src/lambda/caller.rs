//! Checks that a connection comes from the instance's own processes. On the host's loopback, any
//! program could otherwise ask for its calls.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// True if process `pid` or a descendant holds the client's end of this loopback connection.
/// Blocks.
pub(crate) fn is_within(pid: u32, client: SocketAddr, server: SocketAddr) -> io::Result<bool> {
    let Some(inode) = inode_of(client, server)? else { return Ok(false) };
    let socket = format!("socket:[{inode}]");
    let is_it = |link: &PathBuf| fs::read_link(link).is_ok_and(|to| to == Path::new(&socket));
    Ok(levada_runtime::descriptors(pid).iter().any(is_it))
}

fn inode_of(client: SocketAddr, server: SocketAddr) -> io::Result<Option<String>> {
    // An IPv6 socket, as Java's are, shows an IPv4 address as the end of its own.
    let spelled = |address: SocketAddr| {
        format!("{:08X}:{:04X}", u32::from_ne_bytes([127, 0, 0, 1]), address.port())
    };
    let ends = [client, server].map(spelled);
    let find = |table: &str| {
        table.lines().find_map(|row| {
            let fields: Vec<&str> = row.split_whitespace().collect();
            let is_it = fields.get(1)?.ends_with(&ends[0]) && fields.get(2)?.ends_with(&ends[1]);
            fields.get(9).filter(|inode| is_it && **inode != "0").map(|inode| (*inode).to_owned())
        })
    };
    if client.ip() != server.ip() {
        return Ok(None);
    }
    let in_v6 = || find(&fs::read_to_string("/proc/thread-self/net/tcp6").ok()?);
    Ok(find(&fs::read_to_string("/proc/thread-self/net/tcp")?).or_else(in_v6))
}
