//! `ctl login` and `ctl logout`.

use crate::login::{Login, path};
use crate::output::failure::misuse;
use crate::output::note;
use anyhow::{Context, Result};
use berth_client::{Client, Dialer};
use clap::Args;
use std::io::{ErrorKind, IsTerminal};
use std::os::unix::fs::DirBuilderExt;

#[derive(Args)]
pub struct Flags {
    /// The controllers' addresses
    #[arg(env = "BERTH_ADDR", value_name = "HOST:PORT,…")]
    address: String,
    /// Better left out, since other users can see a command line [default: BERTH_TOKEN, or else standard input]
    #[arg(long, env = "BERTH_TOKEN", hide_env = true)]
    token: Option<String>,
}

pub fn ask_for_secret(prompt: &str) -> std::io::Result<String> {
    if std::io::stdin().is_terminal() {
        return rpassword::prompt_password(prompt);
    }
    Ok(std::io::stdin().lines().next().transpose()?.unwrap_or_default())
}

pub async fn login(Flags { address, token }: Flags) -> Result<()> {
    let token =
        token.filter(|token| !token.is_empty()).map_or_else(|| ask_for_secret("token: "), Ok)?.trim().to_owned();
    let name = Client::new(Dialer::new(&address, &token).map_err(misuse)?, note).usage().await?.caller;
    let path = path().context("there is no home directory: set XDG_CONFIG_HOME")?;
    let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path));
    made.with_context(|| format!("can't write {}", path.display()))?;
    berth_host::write_private(&path, &serde_json::to_vec(&Login { address: address.clone(), token })?)?;
    note(format!("logged in to {address} as {name}; the token is in {}", path.display()));
    Ok(())
}

pub fn logout() -> Result<()> {
    match path().map(std::fs::remove_file) {
        Some(Ok(())) => note("logged out; commands now use this machine's own cluster"),
        Some(Err(error)) if error.kind() != ErrorKind::NotFound => {
            return Err(error).context("can't remove the saved login");
        }
        _ => note("not logged in"),
    }
    Ok(())
}
