//! A proxy before an HTTP server that makes it slow and unreliable.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

const BYTES_A_SECOND: f64 = 12e6;
const CUT_AFTER_BYTES: usize = 1 << 20;
const REFUSAL: &[u8] = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

/// It refuses one request, cuts one transfer in each direction, and hangs up on every `POST`.
#[derive(Clone)]
pub struct FlakyProxy {
    pub address: String,
    faults: Arc<Mutex<Vec<&'static str>>>,
}

impl FlakyProxy {
    pub fn start(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy =
            Self { address: listener.local_addr().unwrap().to_string(), faults: Arc::default() };
        let (own, server) = (proxy.clone(), server.to_owned());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&server) else { return };
                for (from, to, cut) in
                    [(&client, &server, "a cut upload"), (&server, &client, "a cut download")]
                {
                    let (own, from, to) =
                        (own.clone(), from.try_clone().unwrap(), to.try_clone().unwrap());
                    thread::spawn(move || {
                        _ = own.pass(&from, &to, cut);
                        [from, to].iter().for_each(|end| _ = end.shutdown(Shutdown::Both));
                    });
                }
            }
        });
        proxy
    }

    /// Returns the faults that it has made, in order.
    pub fn faults(&self) -> Vec<&'static str> {
        self.faults.lock().unwrap().clone()
    }

    fn is_first(&self, fault: &'static str) -> bool {
        let mut faults = self.faults.lock().unwrap();
        let is_first = !faults.contains(&fault);
        faults.extend(is_first.then_some(fault));
        is_first
    }

    fn pass(&self, mut from: &TcpStream, mut to: &TcpStream, cut: &'static str) -> io::Result<()> {
        let (mut buffer, mut passed) = (vec![0; 256 << 10], 0);
        while let length @ 1.. = from.read(&mut buffer)? {
            let chunk = &buffer[..length];
            passed += length;
            let may_refuse = chunk.starts_with(b"PUT /") || chunk.starts_with(b"GET /v2/");
            if may_refuse && self.is_first("a refusal") {
                return from.write_all(REFUSAL);
            } else if chunk.starts_with(b"POST /") || passed > CUT_AFTER_BYTES && self.is_first(cut)
            {
                break;
            }
            thread::sleep(Duration::from_secs_f64(length as f64 / BYTES_A_SECOND));
            to.write_all(chunk)?;
        }
        Ok(())
    }
}
