//! Which cluster a command goes to: the one that is named, or else this machine's own.

use crate::local::Home;
use crate::login;
use crate::output::failure::misuse;
use crate::output::note;
use anyhow::{Result, anyhow, bail};
use berth_client::{Client, Dialer, Id};
use berth_proto::v1::Target;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Gives the cluster in the variables or the saved login.
pub fn named() -> Result<Option<Dialer>> {
    let mut address = variable("BERTH_ADDR");
    let mut token = variable("BERTH_TOKEN");
    // The saved token goes only to a controller that proves to be of its cluster.
    if (address.is_none() || token.is_none())
        && let Some(saved) = login::saved()?
    {
        address.get_or_insert(saved.address);
        token.get_or_insert(saved.token);
    }
    match (address, token) {
        (Some(address), Some(token)) => Dialer::new(&address, &token)
            .map(Some)
            .map_err(|cause| anyhow!("BERTH_ADDR or BERTH_TOKEN is wrong: {cause}")),
        (Some(_), None) => bail!("BERTH_ADDR is set, but BERTH_TOKEN isn't: set it to your token, or run `ctl login`"),
        (None, Some(_)) => {
            bail!("BERTH_TOKEN is set, but BERTH_ADDR isn't: set it to the controller's HOST:PORT, or unset both")
        }
        (None, None) => Ok(None),
    }
}

pub async fn connect() -> Result<Client> {
    connect_or_start(None).await
}

/// Connects and looks up a job or a point, which is how most commands begin.
pub async fn find(id: &Id) -> Result<(Client, Target)> {
    let client = connect().await?;
    let target = id.target(&client).await?;
    Ok((client, target))
}

/// This is like `connect`, but it makes no new cluster.
pub async fn connect_to_existing() -> Result<Client> {
    if named()?.is_none() && !Home::find()?.has_cluster() {
        bail!("this machine has no cluster of its own: set BERTH_ADDR and BERTH_TOKEN, or give --data-dir");
    }
    connect().await
}

pub async fn connect_or_start(simulate_gpus: Option<u32>) -> Result<Client> {
    match named()? {
        Some(_) if simulate_gpus.is_some() => Err(misuse(
            "--simulate-gpus is for this machine's own cluster: unset BERTH_ADDR, or `ctl logout`, to use that",
        )),
        Some(dialer) => Ok(Client::new(dialer, note)),
        None => {
            let home = Home::find()?;
            Ok(Client::new(home.ensure_running(simulate_gpus).await?, note).with_local(home))
        }
    }
}

/// This is like `connect_or_start`, but an idle cluster that came up by itself on other GPUs than this shell has
/// makes way.
pub async fn connect_to_submit(simulate_gpus: Option<u32>) -> Result<Client> {
    if named()?.is_none() {
        Home::find()?.follow_mask().await?;
    }
    connect_or_start(simulate_gpus).await
}
