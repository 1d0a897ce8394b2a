//! `--metrics-listen`: Prometheus's page, and the two probes.

use anyhow::{Context, Result};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus::{Registry, TextEncoder};
use std::sync::{Arc, OnceLock};
use tokio::sync::Mutex;

type Obstacle = Box<dyn Fn() -> Option<String> + Send + Sync>;

/// Not ready, until it is told whom to ask.
#[derive(Clone, Default)]
pub struct Readiness(Arc<OnceLock<Obstacle>>);

impl Readiness {
    /// `obstacle` says why the daemon isn't ready, if it isn't.
    pub fn follow(&self, obstacle: impl Fn() -> Option<String> + Send + Sync + 'static) {
        let _ = self.0.set(Box::new(obstacle));
    }

    fn answer(&self) -> (StatusCode, String) {
        match self.0.get().map_or(Some("starting".to_owned()), |obstacle| obstacle()) {
            Some(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
            None => (StatusCode::OK, "ready\n".to_owned()),
        }
    }
}

/// One at a time, so that a flood of scrapes can't take the threads that the store needs.
async fn scrape(registry: Arc<Mutex<Registry>>) -> impl IntoResponse {
    let registry = registry.lock_owned().await;
    match tokio::task::spawn_blocking(move || TextEncoder::new().encode_to_string(&registry.gather())).await {
        Ok(Ok(page)) => Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], page)),
        _ => Err(StatusCode::INTERNAL_SERVER_ERROR),
    }
}

pub async fn serve(address: &str, registry: Registry, readiness: Readiness) -> Result<()> {
    let listener = tokio::net::TcpListener::bind(address).await;
    let listener = listener
        .with_context(|| format!("can't listen on {address}; choose another HOST:PORT with --metrics-listen"))?;
    let registry = Arc::new(Mutex::new(registry));
    let routes = axum::Router::new()
        .route("/metrics", get(move || scrape(registry)))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async move || readiness.answer()));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}
