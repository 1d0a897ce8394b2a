//! What the Helm chart's hooks and init containers run.

mod join_etcd;

use crate::cluster;

use crate::output::note;
use anyhow::{Context, Result};
use berth_controller::Keys;
use clap::Subcommand;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, ObjectMeta};
use std::path::PathBuf;
use std::time::Duration;

/// Within the five minutes that Helm gives a hook. A job on a node that is down would never end.
const TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Subcommand)]
pub enum Command {
    /// Make a Secret with a new cluster's keys and tokens, unless there is one
    CreateSecret { name: String },
    /// Cancel every job while its agent is still there to put its power limits back
    CancelJobs,
    /// Make a member of the bundled etcd ready to start, and write its configuration, which is given as JSON, to a file
    JoinEtcd { file: PathBuf, configuration: String },
}

async fn create_secret(name: String) -> Result<()> {
    let keys = Keys::generate()?;
    let files = [
        ("cluster.key", String::from_utf8(keys.file_contents()?)?),
        ("admin.token", keys.admin_token(0).reveal()),
        ("join.token", keys.join_token(0).reveal()),
    ];
    let secret = Secret {
        metadata: ObjectMeta { name: Some(name.clone()), ..Default::default() },
        string_data: Some(files.map(|(file, contents)| (file.to_owned(), contents)).into()),
        ..Default::default()
    };
    let secrets = Api::<Secret>::default_namespaced(berth_agent::connect_to_kubernetes().await?);
    match secrets.create(&Default::default(), &secret).await {
        Err(kube::Error::Api(status)) if status.code == 409 => note(format!("the Secret {name} stays as it is")),
        created => created.map(drop).with_context(|| format!("can't create the Secret {name}"))?,
    }
    Ok(())
}

pub async fn run(command: Command) -> Result<()> {
    let cancel_jobs = async {
        let client = cluster::connect().await?;
        client.cancel_and_wait(&client.jobs(Default::default()).await?).await
    };
    match command {
        Command::CreateSecret { name } => create_secret(name).await?,
        Command::JoinEtcd { file, configuration } => join_etcd::run(&file, &configuration).await?,
        // A cluster that doesn't answer must still be removable.
        Command::CancelJobs => {
            if let Err(error) = tokio::time::timeout(TIMEOUT, cancel_jobs).await.map_err(Into::into).flatten() {
                note(format!("warning: not every job has ended: {error:#}"));
            }
        }
    }
    Ok(())
}
