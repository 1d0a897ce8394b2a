//! Whole logs and outputs. A browser's download can't carry the session's header, so it goes by a ticket that works once.

use super::jobs::Part;
use super::problem::problem;
use super::sessions::Viewer;
use anyhow::{Result, bail};
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use berth_client::{Api, fingerprint};
use berth_proto::v1::{self, Target};
use bytes::Bytes;
use http::StatusCode;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

const TICKET_LASTS: Duration = Duration::from_secs(30);

struct Ticket {
    viewer: Rc<Viewer>,
    target: Target,
    part: Part,
    member: v1::Attempt,
    issued_at: Instant,
}

#[derive(Default)]
pub struct Tickets(RefCell<HashMap<[u8; 32], Ticket>>);

impl Ticket {
    /// It goes on where it was if the controller restarts.
    async fn send(&self, body: &mpsc::Sender<Result<Bytes>>) -> Result<()> {
        let Ticket { target, part, member, .. } = self;
        let mut offset = 0;
        let copy = async |mut api: Api| {
            let chunks = if part.outputs {
                api.read_outputs(v1::ReadOutputsRequest {
                    target: Some(*target),
                    attempt: member.id,
                    offset,
                    history: false,
                })
                .await
            } else {
                api.read_log(v1::ReadLogRequest { offset, ..part.log_request(*target, member) }).await
            };
            let mut chunks = chunks?.into_inner();
            while let Some(chunk) = chunks.message().await? {
                if part.outputs && !chunk.note.is_empty() {
                    bail!(chunk.note);
                }
                offset += chunk.data.len() as u64;
                if body.send(Ok(chunk.data)).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        self.viewer.client.call(copy).await
    }
}

impl Tickets {
    pub async fn issue(&self, viewer: &Rc<Viewer>, target: Target, part: Part) -> Result<String> {
        let member = part.find(&viewer.client, target).await?;
        if part.outputs && !member.has_outputs {
            return Err(problem(StatusCode::NOT_FOUND, format!("job {target} has left no outputs")));
        }
        let key = berth_host::random_id()?;
        let mut tickets = self.0.borrow_mut();
        tickets.retain(|_, ticket| ticket.issued_at.elapsed() < TICKET_LASTS);
        let ticket = Ticket { viewer: viewer.clone(), target, part, member, issued_at: Instant::now() };
        tickets.insert(fingerprint(key.as_bytes()), ticket);
        Ok(key)
    }

    pub async fn redeem(&self, key: &str) -> Result<Response> {
        let ticket = self.0.borrow_mut().remove(&fingerprint(key.as_bytes()));
        let ticket = ticket.filter(|ticket| ticket.issued_at.elapsed() < TICKET_LASTS);
        let ticket =
            ticket.ok_or_else(|| problem(StatusCode::NOT_FOUND, "this download has expired: begin it again"))?;
        ticket.viewer.caller().await?;
        let name = match ticket.part {
            Part { outputs: true, .. } => format!("outputs-{}.tar", ticket.target),
            Part { server: true, .. } => format!("server-{}.log", ticket.target),
            _ => format!("job-{}.log", ticket.target),
        };
        let (body, chunks) = mpsc::channel(2);
        // An error breaks the download off, so that a part never passes for the whole.
        tokio::task::spawn_local(async move {
            if let Err(error) = ticket.send(&body).await {
                let _ = body.send(Err(error)).await;
            }
        });
        let headers = [
            (CONTENT_TYPE, "application/octet-stream".to_owned()),
            (CONTENT_DISPOSITION, format!("attachment; filename=\"{name}\"")),
        ];
        Ok((headers, Body::from_stream(ReceiverStream::new(chunks))).into_response())
    }
}
