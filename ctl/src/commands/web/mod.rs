//! `ctl web`: a client of the API that serves pages, with the rights of whoever has signed in.

mod cache;
mod cluster;
mod downloads;
mod jobs;
mod listener;
mod problem;
mod results;
mod routes;
mod sessions;

use crate::output::failure::misuse;
use crate::output::{self, note};
use anyhow::{Context, Result};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use clap::Args;
use ipnet::IpNet;
use listener::Listener;
use reqwest::Url;
use routes::Site;
use sessions::Sessions;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::rc::Rc;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{LocalSet, spawn_local};

#[derive(Args)]
pub struct Flags {
    /// The port on this machine's loopback [default: a free one]
    #[arg(long, value_name = "N", conflicts_with = "listen")]
    port: Option<u16>,
    /// Serve a whole lab there. People sign in with their tokens, to the cluster in BERTH_ADDR or your login
    #[arg(long, value_name = "HOST:PORT", requires = "url", requires = "protection")]
    listen: Option<String>,
    /// With --listen: the address that people open, such as https://berth.example.org. No other is answered
    #[arg(long, value_name = "URL", requires = "listen", value_parser = public_url)]
    url: Option<Url>,
    /// With --listen: the certificate and its chain, in PEM
    #[arg(long, value_name = "FILE", requires_all = ["tls_key", "listen"], group = "protection")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// With --listen, in place of TLS: the addresses or networks of the proxy that has it. No other may connect
    #[arg(long, value_name = "ADDRESS,…", value_delimiter = ',', value_parser = network, requires = "listen", group = "protection")]
    proxy: Vec<IpNet>,
}

fn public_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "https" && url.path() == "/");
    url.ok_or("write https://HOST or https://HOST:PORT, with no path: tokens mustn't travel unencrypted")
}

fn network(text: &str) -> Result<IpNet, &'static str> {
    let found = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    found.map_err(|_| "write an IP address, or a network such as 10.0.0.0/24")
}

fn controllers() -> Result<String> {
    let named = std::env::var("BERTH_ADDR").ok().filter(|address| !address.is_empty());
    let saved = || anyhow::Ok(crate::login::saved()?.map(|login| login.address));
    named
        .map_or_else(saved, |address| Ok(Some(address)))?
        .ok_or_else(|| misuse("--listen needs the controller's address: set BERTH_ADDR"))
}

pub async fn serve(flags: Flags) -> Result<()> {
    let tls = flags.tls_cert.as_deref().zip(flags.tls_key.as_deref()).map(listener::tls).transpose()?;
    let address = flags.listen.unwrap_or_else(|| format!("{}:{}", Ipv4Addr::LOCALHOST, flags.port.unwrap_or(0)));
    let socket =
        TcpListener::bind(&address).await.with_context(|| format!("can't listen on {address}; choose another port"))?;
    let sessions = match &flags.url {
        Some(url) => {
            let sessions = Sessions::for_a_lab(controllers()?);
            output::line(url)?;
            sessions
        }
        None => {
            let client = crate::cluster::connect().await?;
            note(format!("this link works once, and acts as {}. Ctrl-C ends it", client.caller().await?.name));
            Sessions::for_one(client, format!("http://{}", socket.local_addr()?))?
        }
    };
    let site = Rc::new(Site::new(sessions, flags.url));

    // A client stays on one thread, and axum's handlers mayn't, so they pass each request on.
    let (sender, mut requests) = mpsc::channel::<(Request, oneshot::Sender<Response>)>(64);
    let pass_on = async move |request: Request| {
        let (reply, response) = oneshot::channel();
        let _ = sender.send((request, reply)).await;
        response.await.unwrap_or_else(|_| http::StatusCode::INTERNAL_SERVER_ERROR.into_response())
    };
    let answer_all = async {
        while let Some((request, reply)) = requests.recv().await {
            let site = site.clone();
            spawn_local(async move { reply.send(site.answer(request).await) });
        }
    };
    let server = axum::serve(Listener::new(socket, tls, flags.proxy), axum::Router::new().fallback(pass_on));
    // As a container's first process it would otherwise ignore this signal.
    let mut terminate = signal(SignalKind::terminate())?;
    let tasks = LocalSet::new();
    tokio::select! {
        served = server.into_future() => Ok(served?),
        () = tasks.run_until(answer_all) => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}
