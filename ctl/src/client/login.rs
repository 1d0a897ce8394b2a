//! `ctl login` and `ctl logout`: the cluster that commands use when no variable names one.

use crate::client::Client;
use crate::output::failure::misuse;
use crate::output::note;
use anyhow::{Context, Result};
use berth_proto::Dialer;
use clap::Args;
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
use serde::{Deserialize, Serialize};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

#[derive(Args)]
pub struct Flags {
    /// The controllers' addresses
    #[arg(env = "BERTH_ADDR", value_name = "HOST:PORT,…")]
    address: String,
    /// Better left out, since other users can see a command line [default: BERTH_TOKEN, or else standard input]
    #[arg(long, env = "BERTH_TOKEN", hide_env = true)]
    token: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Login {
    pub address: String,
    pub token: String,
}

fn path() -> Option<PathBuf> {
    let config = std::env::var_os("XDG_CONFIG_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    Some(config.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("berth/login.json"))
}

pub fn saved() -> Result<Option<Login>> {
    let Some(path) = path() else { return Ok(None) };
    let damaged = || format!("can't read {}: run `ctl login` again, or `ctl logout`", path.display());
    match std::fs::read(&path) {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied) =>
        {
            Ok(None)
        }
        contents => serde_json::from_slice(&contents.with_context(damaged)?).with_context(damaged),
    }
}

/// For a token that takes the place of the one in use. Says whether that was the saved one.
pub fn replace_token(token: String) -> Result<bool> {
    let is_overridden = std::env::var_os("BERTH_TOKEN").is_some_and(|token| !token.is_empty());
    let (Some(path), Some(old), false) = (path(), saved()?, is_overridden) else { return Ok(false) };
    berth_controller::write_private(&path, &serde_json::to_vec(&Login { token, ..old })?)?;
    Ok(true)
}

fn ask_for_token() -> Result<String> {
    let (mut token, input) = (String::new(), std::io::stdin());
    let modes = tcgetattr(&input).ok();
    if let Some(mut silent) = modes.clone() {
        silent.local_modes = (silent.local_modes - LocalModes::ECHO) | LocalModes::ECHONL;
        tcsetattr(&input, OptionalActions::Now, &silent)?;
        write!(std::io::stderr(), "token: ")?;
    }
    let read = input.read_line(&mut token);
    modes.map(|modes| tcsetattr(&input, OptionalActions::Now, &modes)).transpose()?;
    Ok(read.map(|_| token)?)
}

pub async fn login(Flags { address, token }: Flags) -> Result<()> {
    let token = token.filter(|token| !token.is_empty()).map_or_else(ask_for_token, Ok)?.trim().to_owned();
    let name = Client::new(Dialer::new(&address, &token).map_err(misuse)?, None).usage().await?.caller;
    let path = path().context("there is no home directory: set XDG_CONFIG_HOME")?;
    let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path));
    made.with_context(|| format!("can't write {}", path.display()))?;
    berth_controller::write_private(&path, &serde_json::to_vec(&Login { address: address.clone(), token })?)?;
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
