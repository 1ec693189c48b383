//! A port for a server that cannot choose its own, or must come back on the same one.

use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;

/// A TCP port of loopback that the kernel gives to nobody else while this lives. A server that sets
/// `SO_REUSEADDR` can still listen on it.
pub struct Port {
    pub address: SocketAddr,
    _socket: TcpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        let socket = TcpSocket::new_v4().expect("a socket can be made");
        socket.set_reuseaddr(true).expect("TCP has that option");
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).expect("loopback has a free port");
        Self { address: socket.local_addr().expect("it is bound"), _socket: socket }
    }
}
