//! Decides how a member of the chart's etcd starts. etcd's own image has no shell to do that in.
//!
//! A member that has lost its volume has forgotten its votes, so it must be removed and added again under a new id.
//! It may start a new cluster only when every other member says that it has no data either. Silence doesn't count:
//! two empty members would outvote the one that still has the data.

use crate::output::note;
use anyhow::{Context, Result, anyhow, bail};
use etcd_client::{Certificate, Client, ConnectOptions, Identity, TlsOptions};
use futures_util::future::join_all;
use reqwest::Url;
use serde::Deserialize;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};

/// A member that waits here with no data gives its name to whoever connects.
const EMPTY_PORT: u16 = 2382;
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_secs(1);

/// The part of etcd's configuration file that matters here.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Configuration {
    name: String,
    data_dir: PathBuf,
    initial_cluster: String,
    initial_advertise_peer_urls: String,
    peer_transport_security: TlsFiles,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct TlsFiles {
    trusted_ca_file: PathBuf,
    cert_file: PathBuf,
    key_file: PathBuf,
}

/// As a peer's `/members` lists it, with or without a quorum.
#[derive(Deserialize)]
struct Listed {
    /// A member publishes these through the cluster, so nobody has any until there has been one.
    #[serde(default, rename = "clientURLs")]
    client_urls: Vec<String>,
}

struct Member {
    configuration: Configuration,
    http: reqwest::Client,
    grpc: ConnectOptions,
}

fn has_data(data_dir: &Path) -> Result<bool> {
    let log = data_dir.join("member/wal");
    match std::fs::read_dir(&log) {
        Ok(files) => Ok(files.flatten().any(|file| file.path().extension().is_some_and(|end| end == "wal"))),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error).with_context(|| format!("can't read {}", log.display())),
    }
}

async fn announce_emptiness(listener: TcpListener, name: String) {
    while let Ok((mut peer, _)) = listener.accept().await {
        let _ = peer.write_all(name.as_bytes()).await;
    }
}

/// The name is checked, since DNS may still give an address that another member has now.
async fn announces_emptiness(name: &str, url: &Url) -> bool {
    let ask = async {
        let peer = TcpStream::connect((url.host_str()?, EMPTY_PORT)).await.ok()?;
        let mut answer = String::new();
        peer.take(256).read_to_string(&mut answer).await.ok().map(|_| answer)
    };
    tokio::time::timeout(CALL_TIMEOUT, ask).await.is_ok_and(|answer| answer.as_deref() == Some(name))
}

impl Member {
    fn new(configuration: Configuration) -> Result<Member> {
        berth_client::choose_tls_provider();
        let read = |path: &PathBuf| std::fs::read(path).with_context(|| format!("can't read {}", path.display()));
        let TlsFiles { trusted_ca_file, cert_file, key_file } = &configuration.peer_transport_security;
        let authority = read(trusted_ca_file)?;
        let certificate = read(cert_file)?;
        let key = read(key_file)?;
        let http = reqwest::Client::builder()
            .tls_certs_only(reqwest::Certificate::from_pem_bundle(&authority)?)
            .identity(reqwest::Identity::from_pem(&[&certificate[..], b"\n", &key].concat())?)
            .timeout(CALL_TIMEOUT)
            // The peer port agrees to HTTP/2, and then doesn't speak it.
            .http1_only()
            .no_proxy()
            .build()?;
        let tls = TlsOptions::new()
            .ca_certificate(Certificate::from_pem(authority))
            .identity(Identity::from_pem(certificate, key));
        Ok(Member { configuration, http, grpc: ConnectOptions::new().with_tls(tls).with_require_leader(true) })
    }

    /// The client URLs of the cluster that this peer is in, and none if it has never been in one.
    async fn ask(&self, name: &str, url: &str) -> Result<Vec<String>> {
        let url = Url::parse(url)?;
        if announces_emptiness(name, &url).await {
            return Ok(Vec::new());
        }
        let answer = self.http.get(url.join("members")?).send().await;
        let answer = answer.with_context(|| format!("{name} doesn't answer"))?.error_for_status()?;
        let members: Vec<Listed> = serde_json::from_slice(&answer.bytes().await?)?;
        Ok(members.into_iter().flat_map(|member| member.client_urls).collect())
    }

    /// Leaves this member listed as one that has never started. It can be cut short and done again.
    async fn enrol(&self, endpoint: &str) -> Result<()> {
        let url = &self.configuration.initial_advertise_peer_urls;
        let mut etcd = Client::connect([endpoint], Some(self.grpc.clone())).await?;
        // The list is the asked member's own copy. A read brings that up to date, and fails without a quorum.
        etcd.get("health", None).await?;
        match etcd.member_list().await?.members().iter().find(|member| member.peer_urls().contains(url)) {
            Some(member) if member.client_urls().is_empty() => return Ok(()),
            Some(member) => _ = etcd.member_remove(member.id()).await?,
            None => {}
        }
        etcd.member_add([url], None).await?;
        Ok(())
    }

    /// Gives etcd's `initial-cluster-state`, or else what to wait for.
    async fn try_to_join(&self) -> Result<&'static str> {
        let Configuration { name: own, initial_cluster, .. } = &self.configuration;
        let peers = initial_cluster.split(',').filter_map(|peer| peer.split_once('=')).filter(|(name, _)| name != own);
        let answers = join_all(peers.map(|(name, url)| self.ask(name, url))).await;
        let Some(endpoints) = answers.iter().flatten().find(|endpoints| !endpoints.is_empty()) else {
            return answers.into_iter().try_for_each(|answer| answer.map(drop)).map(|()| "new");
        };
        let mut causes = Vec::new();
        for endpoint in endpoints {
            match tokio::time::timeout(CALL_TIMEOUT, self.enrol(endpoint)).await {
                Ok(Ok(())) => return Ok("existing"),
                Ok(Err(error)) => causes.push(format!("{endpoint}: {error}")),
                Err(_) => causes.push(format!("{endpoint}: no answer")),
            }
        }
        bail!(
            "only a quorum can take this member back; if most have lost their data, restore a backup ({})",
            causes.join("; ")
        )
    }

    async fn join(&self) -> Result<&'static str> {
        let listener =
            TcpListener::bind(("0.0.0.0", EMPTY_PORT)).await.context("can't listen for the other members")?;
        tokio::spawn(announce_emptiness(listener, self.configuration.name.clone()));
        let mut previous = Err(anyhow!(""));
        loop {
            let outcome = self.try_to_join().await;
            match (&outcome, &previous) {
                // A peer that has just restarted lists nobody until it has replayed its log, so it is asked twice.
                (Ok("new"), Err(_)) => {}
                (Ok(state), _) => return Ok(state),
                (Err(why), Err(before)) if why.to_string() == before.to_string() => {}
                (Err(why), _) => note(format!("this member has no data, and waits: {why:#}")),
            }
            previous = outcome;
            tokio::time::sleep(PAUSE).await;
        }
    }
}

pub async fn run(file: &Path, configuration: &str) -> Result<()> {
    let mut whole: serde_json::Map<_, _> =
        serde_json::from_str(configuration).context("the configuration isn't JSON")?;
    let configuration: Configuration = serde_json::from_str(configuration)?;
    // With data, etcd ignores the state.
    if !has_data(&configuration.data_dir)? {
        // A container's first process ignores a signal that it doesn't handle.
        let member = Member::new(configuration)?;
        let mut stop = signal(SignalKind::terminate())?;
        let state = tokio::select! {
            state = member.join() => state?,
            _ = stop.recv() => bail!("stopped before this member could join"),
        };
        note(format!("this member joins the {state} cluster"));
        whole.insert("initial-cluster-state".to_owned(), state.into());
    }
    std::fs::write(file, serde_json::to_vec(&whole)?).with_context(|| format!("can't write {}", file.display()))
}
