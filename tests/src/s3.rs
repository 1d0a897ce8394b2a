//! A real S3 server: SeaweedFS.

use crate::{Daemon, Shell, cache, free_address, has, has_program, wait_until};
use std::process::Command;
use tempfile::TempDir;

const CREDENTIALS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "testtest")];

pub struct S3 {
    pub daemon: Daemon,
    address: String,
    _dir: TempDir,
}

impl S3 {
    /// `None` if it isn't installed. Only one can run on a machine, since it takes fixed sockets in /tmp.
    pub fn start() -> Option<S3> {
        let (weed, dir) = (cache().join("s3/bin/weed"), TempDir::new().unwrap());
        (has("SeaweedFS", weed.exists()) && has_program("curl")).then_some(())?;
        let ip = free_address().split_once(':').unwrap().0.to_owned();
        let mut command = Command::new(weed);
        command.env_clear().envs(CREDENTIALS).current_dir(&dir).args([
            "server",
            "-dir=.",
            "-s3",
            "-master.telemetry=false",
        ]);
        command.args([format!("-ip={ip}"), format!("-ip.bind={ip}"), format!("-s3.ip.bind={ip}")]);
        command.args(["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0"]);
        let s3 =
            S3 { daemon: Daemon::start(command, dir.path().join("log")), address: format!("{ip}:8333"), _dir: dir };
        wait_until("the S3 server takes a write", || s3.takes_a_write());
        Some(s3)
    }

    /// Its `/healthz` says yes some 20 s earlier, and until then it fails writes that come together.
    fn takes_a_write(&self) -> bool {
        let [(_, user), (_, secret)] = CREDENTIALS;
        let mut curl = Command::new("curl");
        // A request that comes while it starts may go unanswered for minutes.
        curl.env_clear().args(["--silent", "--fail", "--max-time", "3", "--request", "PUT", "--data", "x"]);
        curl.args(["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", &format!("{user}:{secret}")]);
        curl.args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
        curl.arg(format!("http://{}/berth/probe", self.address)).output().unwrap().status.success()
    }

    pub fn export(&self, shell: &mut Shell) {
        CREDENTIALS.iter().for_each(|(name, value)| shell.export(name, value));
        shell.export("AWS_ENDPOINT_URL", format!("http://{}", self.address));
        shell.export("BERTH_OBJECT_STORE", "s3://berth/cluster");
    }
}
