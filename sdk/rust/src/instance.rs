//! An instance's main loop: it answers calls.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::channel::{Channel, INIT, PRINT, RAISE, READY, RETURN, misfit, take_u32};
use crate::{Buffer, Error, values};

const PROTOCOL: u32 = 1;
const MAX_PRINT_BYTES: usize = 64 << 10;
const MAX_MESSAGE_BYTES: usize = 16 << 10;

/// The call that a function is serving.
pub struct Call<'a> {
    context: Context,
    channel: &'a mut Channel,
}

/// Where and why a call is made.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Context {
    pub run_id: String,
    pub step: String,
    pub attempt: u32,
    /// The call's id. It is the same for every attempt, so it serves as an idempotency key.
    pub call_id: String,
    #[serde(skip)]
    pub node: String,
    deadline: f64,
}

impl Context {
    /// Returns the time at which this attempt times out.
    pub fn deadline(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs_f64(self.deadline)
    }
}

impl Call<'_> {
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Adds a line to this call's log.
    pub fn log(&mut self, line: impl std::fmt::Display) {
        match self.channel.is_lane {
            true => {
                let line = format!("{line}\n");
                _ = line
                    .as_bytes()
                    .chunks(MAX_PRINT_BYTES)
                    .try_for_each(|text| self.channel.send(PRINT, text));
            }
            false => println!("{line}"),
        }
    }

    /// Allocates a buffer for a result, filled with zeros.
    pub fn buffer(&mut self, length: usize) -> Result<Buffer, Error> {
        Ok(self.channel.allocate(length)?)
    }
}

#[derive(Deserialize)]
struct Init {
    protocol: u32,
    node: String,
    inline_bytes: usize,
    #[serde(default)]
    calls_per_instance: u32,
    #[serde(default)]
    abilities: Vec<String>,
}

/// Answers calls until the agent ends the process. `A` is read from the step's `with`.
///
/// A panic fails the call with the class `Panic`, and the instance goes on.
pub fn serve<A: DeserializeOwned, R: Serialize>(
    function: impl FnMut(A, &mut Call) -> Result<R, Error>,
) -> ! {
    exit(connect(&["ring"]).and_then(|(channel, init)| answer_all(channel, &init, function)))
}

/// Like [`serve`], with a thread for each of the function's `calls_per_instance`.
///
/// The calls share `TMPDIR` and stdout. What one writes to [`Call::log`] goes to its own log.
pub fn serve_shared<A: DeserializeOwned, R: Serialize>(
    function: impl Fn(A, &mut Call) -> Result<R, Error> + Sync,
) -> ! {
    exit(connect(&["lanes", "ring"]).and_then(|(mut channel, init)| {
        if init.calls_per_instance <= 1 {
            return answer_all(channel, &init, function);
        }
        let (init, function) = (&init, &function);
        std::thread::scope(|scope| {
            loop {
                let lane = channel.accept_lane().unwrap_or_else(|error| exit(Err(error)));
                scope.spawn(move || exit(answer_all(lane, init, function)));
            }
        })
    }))
}

fn exit(Err(error): io::Result<Infallible>) -> ! {
    if error.kind() != io::ErrorKind::UnexpectedEof {
        eprintln!("levada: {error}");
    }
    std::process::exit(1)
}

/// Connects to the agent, and says that the function is loaded, and which abilities it has.
fn connect(abilities: &[&str]) -> io::Result<(Channel, Init)> {
    let path = std::env::var_os("LEVADA_SOCKET")
        .ok_or(io::Error::other("this program is for Levada to run"))?;
    let unheard = |error| {
        io::Error::other(format!(
            "cannot reach the agent; has the function `protocol: native`? {error}"
        ))
    };
    let mut channel = Channel::new(UnixStream::connect(path).map_err(unheard)?);
    let init: Init = serde_json::from_slice(&channel.receive(INIT)?)?;
    if init.protocol != PROTOCOL {
        return Err(io::Error::other(format!(
            "this SDK speaks only version {PROTOCOL} of the protocol"
        )));
    }
    let mut lifeline = File::from(channel.descriptors.pop_front().ok_or_else(misfit)?);
    std::thread::spawn(move || {
        _ = lifeline.read_to_end(&mut Vec::new());
        std::process::exit(1)
    });
    let output = channel.descriptors.pop_front().ok_or_else(misfit)?;
    rustix::stdio::dup2_stdout(&output)?;
    rustix::stdio::dup2_stderr(&output)?;
    channel.inline_bytes = init.inline_bytes;
    let is_offered = |ability: &&&str| init.abilities.iter().any(|offered| offered == **ability);
    let abilities = Vec::from_iter(abilities.iter().filter(is_offered).copied());
    let ready = serde_json::to_vec(&serde_json::json!({"abilities": abilities}))?;
    // An agent that knows no abilities expects an empty `Ready`.
    channel.send(READY, if abilities.is_empty() { &[] } else { &ready })?;
    if abilities.contains(&"ring") {
        channel.accept_ring(output)?;
    }
    Ok((channel, init))
}

fn answer_all<A: DeserializeOwned, R: Serialize>(
    mut channel: Channel,
    Init { node, .. }: &Init,
    mut function: impl FnMut(A, &mut Call) -> Result<R, Error>,
) -> io::Result<Infallible> {
    let mut handler = |json: &[u8], call: &mut Call| {
        let arguments =
            serde_json::from_slice(json).map_err(|error| Error::new("BadArguments", error))?;
        serde_json::to_vec(&function(arguments, call)?)
            .map_err(|error| Error::new("BadResult", error))
    };
    let mut random = [0; 16];
    getrandom::fill(&mut random).map_err(|error| io::Error::other(error.to_string()))?;
    let mut calls = 0u64;
    loop {
        let frame = channel.receive_call()?;
        calls += 1;
        values::begin_call(format!("bytes:{}:{calls}:", hex::encode(random)));
        let body = &mut &frame[..];
        let length = take_u32(body)? as usize;
        let context = Context {
            node: node.clone(),
            ..serde_json::from_slice(body.split_off(..length).ok_or_else(misfit)?)?
        };
        take_u32(body)?;
        let (_, arguments) = values::read(body, &channel)?;
        let call =
            AssertUnwindSafe(|| handler(&arguments, &mut Call { context, channel: &mut channel }));
        let (kind, answer) = match catch_unwind(call).unwrap_or_else(|panic| Err(panicked(&*panic)))
        {
            Ok(json) => (RETURN, values::write(&json, &mut channel)?),
            Err(Error { class, message }) => {
                values::end_call();
                let message = shorten(message);
                (
                    RAISE,
                    serde_json::to_vec(&serde_json::json!({"types": [class], "message": message}))?,
                )
            }
        };
        channel.granted.clear();
        _ = io::stdout().flush();
        channel.answer(kind, &[channel.held(), answer].concat())?;
        if !channel.is_lane {
            empty_tmp_dir();
        }
    }
}

fn panicked(payload: &(dyn std::any::Any + Send)) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    Error::new("Panic", text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("it panicked"))
}

fn empty_tmp_dir() {
    // Empty only `TMPDIR`, and never the default folder, which is everybody's.
    for entry in std::env::var_os("TMPDIR").into_iter().flat_map(fs::read_dir).flatten().flatten() {
        _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
    }
}

/// Cuts a long message, and marks the cut so that the agent can hide a secret that crosses it.
fn shorten(mut message: String) -> String {
    match message.drain(message.floor_char_boundary(MAX_MESSAGE_BYTES)..).count() {
        0 => message,
        cut => format!("{message} [{cut} characters cut]"),
    }
}
