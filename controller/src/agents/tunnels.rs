//! Has a node dial back, and hands its call to the client's that waits for it.

use crate::error::Error;
use crate::grpc::{Rpc, Sink};
use crate::leader::LeaderHandle;
use crate::shared_values::SharedValues;
use berth_model::Attempt;
use berth_proto::v1::{self, frame, order};
use parking_lot::Mutex;
use std::time::Duration;
use tokio::sync::oneshot;
use tonic::{Status, Streaming};

const DIAL_BACK_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct NodeEnd {
    pub from_node: Streaming<v1::Frame>,
    pub to_node: Sink<v1::Frame>,
    /// The node's call lasts for as long as this is kept.
    _open: oneshot::Sender<()>,
}

#[derive(Default)]
pub(crate) struct Tunnels {
    expected: SharedValues<String, Mutex<Option<oneshot::Sender<NodeEnd>>>>,
}

impl Tunnels {
    pub async fn dial_back(
        &self,
        leader: &LeaderHandle,
        attempt: &Attempt,
        position: usize,
        opening: v1::Opening,
    ) -> Rpc<NodeEnd> {
        let tunnel = berth_host::random_id()?;
        let (expect, arrived) = oneshot::channel();
        let _expected = self.expected.share(tunnel.clone(), || Mutex::new(Some(expect)).into());
        let order = order::Kind::OpenTunnel(v1::OpenTunnel {
            tunnel,
            attempt: attempt.id.of_member(position).0,
            opening: Some(opening),
        });
        let node = &attempt.members[position].node;
        let asked = node.clone();
        if !leader.inspect(move |leader| leader.nodes().send_now(&asked, order)).await? {
            return Err(Status::failed_precondition(format!("node {node} is unreachable")));
        }
        let silent = |_| Status::deadline_exceeded(format!("node {node} doesn't answer"));
        Ok(tokio::time::timeout(DIAL_BACK_TIMEOUT, arrived).await.map_err(silent)?.map_err(|_| Error::Deposed(None))?)
    }

    pub(super) async fn attach_node(&self, mut from_node: Streaming<v1::Frame>, to_node: Sink<v1::Frame>) -> Rpc<()> {
        let expected = match from_node.message().await?.and_then(|first| first.kind) {
            Some(frame::Kind::Tunnel(tunnel)) => self.expected.get(&tunnel),
            _ => None,
        };
        let client = expected.and_then(|client| client.lock().take());
        let client = client.ok_or_else(|| Status::not_found("nobody waits for this tunnel"))?;
        let (open, closed) = oneshot::channel();
        let _ = client.send(NodeEnd { from_node, to_node, _open: open });
        let _ = closed.await;
        Ok(())
    }
}
