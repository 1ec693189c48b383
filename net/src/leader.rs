//! Finds the controller that leads. The others refuse connections.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::select_ok;
use levada_proto::control::Greeting;
use quinn::{Connection, Endpoint};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::link;
use crate::tls::{CONTROLLER_NAME, Pin};

/// How long a controller that does not lead is asked again, in one attempt to connect.
const ELECTION_WAIT: Duration = Duration::from_secs(2);
const REDIAL_DELAY: Duration = Duration::from_millis(250);
/// How long a newcomer goes on trying while no leader answers.
const PATIENCE: Duration = Duration::from_secs(60);

/// Dials all the controllers at once, of which there must be one, and connects to the leader.
pub async fn connect(endpoint: &Endpoint, controllers: &[SocketAddr]) -> io::Result<Connection> {
    let deadline = Instant::now() + ELECTION_WAIT;
    let dial = async |address: SocketAddr| loop {
        match link::connect(endpoint, address, CONTROLLER_NAME).await {
            Err(why) if why.kind() == ErrorKind::ConnectionRefused && Instant::now() < deadline => {
                sleep(REDIAL_DELAY).await
            }
            outcome => return outcome,
        }
    };
    let attempts: Vec<_> = controllers.iter().map(|address| Box::pin(dial(*address))).collect();
    Ok(select_ok(attempts).await?.0)
}

/// Greets the leader as one who has no certificate yet, and returns its answer.
pub async fn ask_to_join<T: DeserializeOwned>(
    controllers: &[SocketAddr],
    pin: Pin,
    greeting: &Greeting,
) -> io::Result<Result<T, String>> {
    let endpoint = link::newcomer_endpoint(controllers[0], pin)?;
    let deadline = Instant::now() + PATIENCE;
    let may_pass = |why: &io::Error| {
        matches!(why.kind(), ErrorKind::TimedOut | ErrorKind::ConnectionRefused)
            && Instant::now() < deadline
    };
    let connection = loop {
        match connect(&endpoint, controllers).await {
            Err(why) if may_pass(&why) => {
                tracing::warn!("waiting for the controller at {}: {why}", list(controllers));
            }
            connection => break connection?,
        }
    };
    let (mut send, mut receive) = connection.open_bi().await?;
    link::write_frame(&mut send, greeting).await?;
    link::read_frame(&mut receive).await
}

/// Lists addresses for a message.
pub fn list(controllers: &[SocketAddr]) -> String {
    controllers.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or ")
}
