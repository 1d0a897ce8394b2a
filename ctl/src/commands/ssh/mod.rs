//! `ctl ssh-config`: ssh reaches an sshd that `ctl exec` starts within the job, so the node opens no port for it.

use crate::cluster;
use crate::commands::attach;
use crate::login;
use crate::output::{self, note};
use anyhow::{Context, Result, ensure};
use berth_client::Id;
use clap::Args;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const SERVE: &str = include_str!("serve.sh");

#[derive(Args)]
pub struct ProxyFlags {
    id: Id,
}

fn serve(public_key: &str) -> Vec<String> {
    ["sh", "-c", SERVE, "sh", public_key.trim()].map(str::to_owned).to_vec()
}

/// Gives the private key's file, and makes it the first time.
fn key_file() -> Result<PathBuf> {
    let file = login::path().context("there is no home directory: set XDG_CONFIG_HOME")?.with_file_name("ssh_key");
    if !file.exists() {
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(file.parent().unwrap_or(&file));
        made.with_context(|| format!("can't write {}", file.display()))?;
        let status =
            Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-C", "berth", "-f"]).arg(&file).status();
        ensure!(status.context("can't run ssh-keygen: install OpenSSH's client")?.success(), "ssh-keygen has failed");
    }
    Ok(file)
}

/// ssh expands what follows a `%`, in a path as in a command.
fn for_ssh(path: &Path) -> String {
    path.to_string_lossy().replace('%', "%%")
}

pub async fn config(id: Id) -> Result<()> {
    let (client, target) = cluster::find(&id).await?;
    let account = attach::output_of(&client, target, serve("")).await?;
    let account = account.trim();
    // The name comes from the job's image, and must add nothing to the user's configuration.
    let is_plain = account.chars().all(|c| c.is_ascii_alphanumeric() || "._-@".contains(c));
    ensure!(is_plain && !account.is_empty(), "the job's account has no name that sshd would take");
    let ctl = for_ssh(&std::env::current_exe()?);
    output::line(format!(
        "Host berth-{target}
  User {account}
  ProxyCommand {} ssh-proxy {target}
  IdentityFile \"{}\"
  IdentitiesOnly yes
  # Each connection has a new host key. The way there is secured by your Berth token.
  StrictHostKeyChecking no
  UserKnownHostsFile /dev/null
  LogLevel ERROR",
        shlex::try_quote(&ctl)?,
        for_ssh(&key_file()?),
    ))?;
    note(format!("with these lines in ~/.ssh/config, `ssh berth-{target}` gets in for as long as the job runs"));
    Ok(())
}

pub async fn proxy(ProxyFlags { id }: ProxyFlags) -> Result<u8> {
    let public = key_file()?.with_extension("pub");
    let key = std::fs::read_to_string(&public).with_context(|| format!("can't read {}", public.display()))?;
    attach::exec(attach::ExecFlags::new(id, serve(&key))).await
}
