//! The saved login: the cluster that commands use when no variable names one.

use anyhow::{Context, Result};
use etcetera::BaseStrategy;
use serde::{Deserialize, Serialize};
use std::io::ErrorKind;
use std::path::PathBuf;

#[derive(Serialize, Deserialize)]
pub struct Login {
    pub address: String,
    pub token: String,
}

pub fn path() -> Option<PathBuf> {
    Some(etcetera::choose_base_strategy().ok()?.config_dir().join("berth/login.json"))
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
    berth_host::write_private(&path, &serde_json::to_vec(&Login { token, ..old })?)?;
    Ok(true)
}
