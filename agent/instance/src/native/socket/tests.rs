use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use super::*;

const LINGER: Duration = Duration::from_secs(60);

/// Makes a socket whose last close blocks until the server reads, which it never does.
fn slow_to_close(server: &TcpListener) -> TcpStream {
    let mut stream = TcpStream::connect(server.local_addr().unwrap()).unwrap();
    stream.set_nonblocking(true).unwrap();
    while stream.write(&[0; 1 << 16]).is_ok() {}
    rustix::net::sockopt::set_socket_linger(&stream, Some(LINGER)).unwrap();
    stream
}

#[tokio::test]
async fn a_descriptor_that_is_slow_to_close_does_not_hold_up_the_agent() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let (ours, theirs) = UnixStream::pair().unwrap();
    let [mut agent, mut instance] = [ours, theirs].map(|end| Socket::new(end, MAX_FRAME_BYTES));
    // The first is read, and the second is still queued when the socket closes.
    for _ in 0..2 {
        instance.send_with(16, b"", &[slow_to_close(&server).as_fd()]).await.unwrap();
    }
    let began = Instant::now();
    assert_eq!(agent.receive().await.err().unwrap().to_string(), "it passed a descriptor");
    drop(agent);
    assert!(began.elapsed() < LINGER / 2);
}
