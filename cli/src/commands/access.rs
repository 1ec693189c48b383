//! `login` and `token`.

use std::io::{self, IsTerminal};

use anyhow::Result;
use levada_proto::{Role, Token};
use reqwest::Method;
use serde_json::json;

use super::table::{ListArguments, text};
use super::{Usage, answer};
use crate::client::{Client, ConnectionArguments, Login, Logins, pin_from_env, token_from_env};
use crate::progress;

#[derive(clap::Args)]
pub struct LoginArguments {
    /// The controller's or any agent's
    address: Option<String>,
    #[command(flatten)]
    connection: ConnectionArguments,
}

#[derive(clap::Subcommand)]
pub enum TokenCommand {
    /// Make a token, and print it
    Create {
        /// What it may do
        #[arg(long, value_parser = ["admin", "deploy", "invoke", "signal", "read", "metrics", "hook", "join", "controller"])]
        role: String,
        /// What lists and the audit log call it
        #[arg(long)]
        name: Option<String>,
        /// The workflows that it may reach: a name, or a pattern such as 'data-*'
        #[arg(long, value_name = "PATTERN")]
        workflow: Option<String>,
        /// How long it lasts [default: 1h for join and controller, else for ever]
        #[arg(long, value_name = "DURATION")]
        ttl: Option<String>,
        #[command(flatten)]
        connection: ConnectionArguments,
    },
    /// List the tokens' ids and roles
    List(ListArguments),
    /// End a token
    Revoke {
        /// The token, or its id
        token: String,
        #[command(flatten)]
        connection: ConnectionArguments,
    },
}

pub async fn login(LoginArguments { address, connection }: LoginArguments) -> Result<()> {
    let url = address
        .unwrap_or_else(|| connection.given_url().unwrap_or(crate::client::DEFAULT_URL).to_owned());
    let token = token_from_env().map_or_else(read_token, Ok)?;
    let login = Login {
        pin: pin_from_env()?.or(levada_net::token::pin_of(&token)).map(|pin| pin.to_string()),
        token,
        controllers: Vec::new(),
    };
    let client = Client::new(&url, login.clone())?;
    client.check_token().await?;
    let path = Logins::save(&url, Login { controllers: client.controllers(), ..login })?;
    progress::say(format_args!("Logged in to {url}; the token is in {}", path.display()));
    Ok(())
}

fn read_token() -> Result<String> {
    if io::stdin().is_terminal() {
        progress::write(b"Token: ");
    }
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let token = Some(line.trim_start_matches('\u{feff}').trim()).filter(|token| !token.is_empty());
    Ok(token.ok_or(Usage("give the token on stdin, or in LEVADA_TOKEN".to_owned()))?.to_owned())
}

pub async fn token(command: TokenCommand) -> Result<()> {
    match command {
        TokenCommand::Create { role, name, workflow, ttl, connection } => {
            let wanted =
                json!({"role": role, "name": name, "workflow": workflow, "ttl": ttl}).to_string();
            answer(text(
                &connection.client()?.call(Method::POST, &["tokens"], wanted).await?["token"],
            ))
        }
        TokenCommand::List(list) => {
            let columns = ["id", "role", "workflow", "expires_at", "name"];
            list.show("tokens", ["ID", "ROLE", "WORKFLOW", "EXPIRES", "NAME"], |token| {
                columns.map(|key| text(&token[key]))
            })
            .await
        }
        TokenCommand::Revoke { token, connection } => {
            // A token itself must not go into a URL.
            let own_id = Token::new(&token, Role::Read).id();
            let is_id = token.len() == own_id.len() && token.chars().all(|c| c.is_ascii_hexdigit());
            let id = if is_id { &token } else { &own_id };
            connection.client()?.call(Method::DELETE, &["tokens", id], "").await.map(drop)
        }
    }
}
