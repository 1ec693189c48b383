//! A proxy between the browser and an agent, which cuts the requests that it is told to.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Copy, PartialEq)]
pub enum Loss {
    /// The agent never sees the request.
    Request,
    /// The agent acts, and the browser never hears of it.
    Answer,
}

/// What is lost of the requests whose first line has this text.
type Rule = Arc<Mutex<Option<(Loss, &'static str)>>>;

pub struct Meddler {
    pub url: String,
    rule: Rule,
}

impl Meddler {
    pub fn start(agent_url: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (own, agent) = (Self { url, rule: Rule::default() }, agent_url.replace("http://", ""));
        let rule = own.rule.clone();
        thread::spawn(move || {
            for browser in listener.incoming().flatten() {
                let (rule, Ok(agent)) = (rule.clone(), TcpStream::connect(&agent)) else { return };
                thread::spawn(move || relay(&browser, &agent, &rule));
            }
        });
        own
    }

    /// It does so until `mend`, since a browser sends a request again by itself.
    pub fn lose(&self, loss: Loss, part_of_line: &'static str) {
        *self.rule.lock().unwrap() = Some((loss, part_of_line));
    }

    pub fn mend(&self) {
        *self.rule.lock().unwrap() = None;
    }
}

fn relay(browser: &TcpStream, agent: &TcpStream, rule: &Rule) {
    let loses_answer = AtomicBool::new(false);
    let passes_request = |chunk: &[u8]| {
        let text = String::from_utf8_lossy(chunk);
        let line = text.lines().next().unwrap_or_default();
        let loss = rule.lock().unwrap().filter(|(_, part)| line.contains(part)).map(|rule| rule.0);
        loses_answer.fetch_or(loss == Some(Loss::Answer), Ordering::SeqCst);
        loss != Some(Loss::Request)
    };
    let close = |_| [browser, agent].iter().for_each(|end| _ = end.shutdown(Shutdown::Both));
    thread::scope(|scope| {
        scope.spawn(|| close(copy(browser, agent, passes_request)));
        close(copy(agent, browser, |_| !loses_answer.load(Ordering::SeqCst)));
    });
}

/// Copies until a chunk does not pass.
fn copy(
    mut from: &TcpStream,
    mut to: &TcpStream,
    passes: impl Fn(&[u8]) -> bool,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    to.set_nodelay(true)?;
    while let length @ 1.. = from.read(&mut buffer)?
        && passes(&buffer[..length])
    {
        to.write_all(&buffer[..length])?;
    }
    Ok(())
}
