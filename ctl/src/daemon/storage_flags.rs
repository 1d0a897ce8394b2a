//! The flags that say where a cluster keeps its state, which the controller, `backup` and `restore` share.

use anyhow::Result;
use berth_controller::StorageConfig;
use berth_controller::kv::{EtcdConfig, Password};
use clap::Args;
use std::path::PathBuf;

#[derive(Args)]
pub struct StorageFlags {
    /// The cluster's keys, created if missing [default: DIR/cluster.key]
    #[arg(long, env = "BERTH_KEY_FILE", value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// For logs, outputs and ended jobs: a directory that all controllers share, or s3://BUCKET/PREFIX [default: DIR/objects]
    #[arg(long, env = "BERTH_OBJECT_STORE", value_name = "URL")]
    object_store: Option<String>,
    /// Keep the state in etcd, in place of the embedded store
    #[arg(long, env = "BERTH_ETCD", value_name = "URL,…", value_delimiter = ',')]
    etcd: Vec<String>,
    /// Where the cluster's keys lie in etcd
    #[arg(long, env = "BERTH_ETCD_PREFIX", default_value = "/berth", value_name = "PREFIX")]
    etcd_prefix: String,
    /// The user to log in to etcd as, with BERTH_ETCD_PASSWORD or --etcd-password-file
    #[arg(long, env = "BERTH_ETCD_USER", value_name = "NAME")]
    etcd_user: Option<String>,
    /// Holds that user's password
    #[arg(long, env = "BERTH_ETCD_PASSWORD_FILE", value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,
    /// The CA of etcd's https:// URLs [default: the system's]
    #[arg(long, env = "BERTH_ETCD_CACERT", value_name = "FILE")]
    etcd_cacert: Option<PathBuf>,
    /// A client certificate for etcd
    #[arg(long, env = "BERTH_ETCD_CERT", value_name = "FILE", requires = "etcd_key")]
    etcd_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, env = "BERTH_ETCD_KEY", value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// Drop etcd's history, which is that of all its users [default: only if Berth can see that it is the only one]
    #[arg(long, env = "BERTH_ETCD_COMPACT", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", action = clap::ArgAction::Set)]
    etcd_compact: Option<bool>,
}

impl StorageFlags {
    fn password(&self) -> Result<Password> {
        if let Some(path) = &self.etcd_password_file {
            return Ok(Password::InFile(path.clone()));
        }
        let missing =
            |_| crate::output::failure::misuse("--etcd-user needs BERTH_ETCD_PASSWORD or --etcd-password-file");
        std::env::var("BERTH_ETCD_PASSWORD").map(Password::Given).map_err(missing)
    }

    pub fn config(self, data_dir: PathBuf) -> Result<StorageConfig> {
        let etcd = EtcdConfig {
            user: self.etcd_user.clone().map(|name| anyhow::Ok((name, self.password()?))).transpose()?,
            endpoints: self.etcd,
            prefix: self.etcd_prefix,
            ca_file: self.etcd_cacert,
            identity_files: self.etcd_cert.zip(self.etcd_key),
            compact: self.etcd_compact,
        };
        let etcd = Some(etcd).filter(|etcd| !etcd.endpoints.is_empty());
        Ok(StorageConfig { data_dir, etcd, key_file: self.key_file, object_store: self.object_store })
    }
}
