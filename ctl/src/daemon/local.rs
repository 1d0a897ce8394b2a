//! The process of this machine's own cluster.

use crate::local::{Home, Running, Setup};
use anyhow::{Context, Result};
use berth_agent::Standing;
use berth_controller::Controller;
use berth_spec::units::duration;
use std::io::Write;
use std::time::Duration;

const IDLE_EXIT: Duration = Duration::from_secs(600);

/// It says on standard output when it is ready.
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
    let handle = controller.handle();
    let mut connected = agent.connected();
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
