//! `ctl up` and `ctl down`.

use crate::local::Home;
use crate::node_flags::NodeFlags;
use crate::output::note;
use anyhow::{Context, Result};
use berth_client::Client;
use berth_model::text::plural;

pub async fn up(flags: NodeFlags) -> Result<()> {
    Home::find()?.bring_up(flags.absolute()?).await?;
    if std::env::var_os("BERTH_ADDR").is_some_and(|address| !address.is_empty()) || crate::login::saved()?.is_some() {
        note(
            "note: BERTH_ADDR is set or you are logged in, so other commands go there and not to this machine's own cluster",
        );
    }
    Ok(())
}

pub async fn down(cancel: bool) -> Result<()> {
    let home = Home::find()?;
    if cancel && home.setup().is_some() {
        home.ensure_running(None).await?;
    }
    let _turn = home.take_turn()?;
    let Some(running) = home.running() else {
        note("this machine's own cluster isn't running");
        return Ok(());
    };
    let client = Client::new(home.dialer(&running)?, note);
    // A cluster that no longer answers must still be stoppable.
    let mut live = client.jobs(Default::default()).await.ok();
    if cancel {
        let jobs = live.replace(Vec::new()).context("the cluster doesn't answer; leave out --cancel")?;
        client.cancel_and_wait(&jobs).await?;
    }
    home.stop(&running, live.as_ref().is_some_and(Vec::is_empty)).await?;
    note("stopped this machine's own cluster");
    if let Some(count @ 1..) = live.map(|jobs| jobs.len()) {
        note(format!(
            "it has {} left: what runs goes on, the rest waits for the next `ctl` command, and `ctl down --cancel` ends all",
            plural(count, "job")
        ));
    }
    Ok(())
}
