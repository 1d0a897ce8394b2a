//! This machine's own cluster: a controller and an agent in one background process, for its owner alone.

mod home;
mod logind;

pub use home::Home;

use crate::client::Client;
use crate::daemon::node_flags::NodeFlags;
use crate::output::note;
use anyhow::{Context, Result};
use berth_agent::Standing;
use berth_controller::Controller;
use berth_spec::units::{duration, plural};
use home::{Running, Setup};
use std::io::Write;
use std::time::Duration;

pub const SERVE_COMMAND: &str = "__cluster";
const IDLE_EXIT: Duration = Duration::from_secs(600);

pub async fn up(flags: NodeFlags) -> Result<()> {
    Home::find()?.bring_up(flags.absolute()?).await?;
    if std::env::var_os("BERTH_ADDR").is_some_and(|address| !address.is_empty())
        || crate::client::login::saved()?.is_some()
    {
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
    let client = Client::new(home.dialer(&running)?, None);
    // A cluster that no longer answers must still be stoppable.
    let mut live = client.jobs(Default::default()).await.ok();
    if cancel {
        let jobs = live.replace(Vec::new()).context("the cluster doesn't answer; leave out --cancel")?;
        crate::commands::control::cancel_and_wait(&client, &jobs).await?;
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

/// The background process. It says on standard output when it is ready.
pub async fn serve() -> Result<()> {
    let home = Home::find()?;
    let _alive = home.mark_alive()?;
    let Setup { flags, on_demand } = home.setup().context("the cluster's flags are missing: run `ctl up`")?;
    let simulated_gpus = flags.simulate_gpus;
    let config = berth_controller::Config {
        listen: "127.0.0.1:0".to_owned(),
        advertise: None,
        retain: flags.retain,
        export_job_metrics: None,
        storage: berth_controller::StorageConfig { data_dir: home.path("controller"), ..Default::default() },
    };
    let standing = if on_demand { Standing::OnDemand } else { Standing::Own };
    let (controller, agent) =
        tokio::try_join!(Controller::open(config), flags.open_agent(home.path("agent"), None, standing))?;
    let running = Running { pid: std::process::id(), address: controller.address.to_string(), simulated_gpus };
    let dialer = home.dialer_with(&running, "join.token")?;
    let (handle, mut connected) = (controller.handle(), agent.connected());
    let idle_exit = std::env::var("BERTH_IDLE_EXIT").ok().and_then(|text| duration(&text).ok()).unwrap_or(IDLE_EXIT);
    let until_idle = async {
        connected.wait_for(|connected| *connected).await?;
        home.announce(&running)?;
        let _ = writeln!(std::io::stdout(), "ready");
        loop {
            tokio::time::sleep(idle_exit / 20).await;
            if handle.is_idle_for(idle_exit).await && home.setup().is_none_or(|setup| setup.on_demand) {
                tracing::info!("exiting, since there is nothing to do");
                home.forget(true);
                return Ok(());
            }
        }
    };
    tokio::select! {
        result = tokio::spawn(controller.run()) => result?,
        result = tokio::spawn(agent.run(dialer, None)) => result?,
        result = until_idle => result,
    }
}
