//! A standby passes each call on to the leader, byte for byte and with the caller's own token.

use crate::leader::{LeaderHandle, Route};
use crate::shared_values::SharedValues;
use crate::storage::keys::Keys;
use berth_client::Dialer;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, timeout_at};
use tonic::Status;
use tonic::body::Body;
use tonic::transport::Channel;
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};
use tower::{Service, ServiceExt};

/// Keeps two controllers that each think the other leads from passing a call to and fro.
const FORWARDED: &str = "berth-forwarded";
/// How long a call waits for there to be a leader, before its caller is sent on to another controller.
const TIMEOUT: Duration = Duration::from_millis(700);

/// No other controller can help while this one loads, and a thousand nodes that dial again would slow it down.
/// It is less than an agent waits.
const TIMEOUT_WHILE_LOADING: Duration = Duration::from_millis(3500);

/// One for each caller's connection, so that one's flood or stalled stream can't hold up another's heartbeat.
type Connections = SharedValues<(Option<SocketAddr>, String), OnceCell<Channel>>;

#[derive(Clone)]
pub(crate) struct Forwarding<S> {
    own: S,
    finder: Arc<Finder>,
}

struct Finder {
    route: watch::Sender<Route>,
    /// Only its fingerprint of the cluster is used.
    token: String,
    connections: Connections,
}

pub(crate) fn layer<S>(
    leader: &LeaderHandle,
    keys: &Keys,
) -> impl tower::Layer<S, Service = Forwarding<S>> + Clone + use<S> {
    let token = keys.join_token(0).reveal();
    let finder = Arc::new(Finder { route: leader.route.clone(), token, connections: Connections::default() });
    tower::layer::layer_fn(move |own| Forwarding { own, finder: finder.clone() })
}

impl<S> Service<Request<Body>> for Forwarding<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Future: Send> + Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response<Body>, S::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let Forwarding { own, finder } = self.clone();
        Box::pin(async move {
            if crate::api::health::is_standard_call(request.uri().path()) {
                return own.oneshot(request).await;
            }
            let caller = request.extensions().get::<TlsConnectInfo<TcpConnectInfo>>();
            let caller = caller.and_then(|connection| connection.get_ref().remote_addr());
            match find_leader(&finder, caller, !request.headers().contains_key(FORWARDED)).await {
                Some(upstream) => Ok(upstream.pass_on(request).await),
                // Unless this one leads, its gate says why nothing can be done.
                None => own.oneshot(request).await,
            }
        })
    }
}

struct Upstream {
    channel: Channel,
    address: String,
    route: watch::Receiver<Route>,
    _connection: Arc<OnceCell<Channel>>,
}

async fn replaced(route: &mut watch::Receiver<Route>, address: &str) {
    let _ = route.wait_for(|route| !matches!(route, Route::There(leader) if leader == address)).await;
}

/// `None` if the call stays here.
async fn find_leader(finder: &Finder, caller: Option<SocketAddr>, may_forward: bool) -> Option<Upstream> {
    let mut route = finder.route.subscribe();
    let began = Instant::now();
    let deadline = began + TIMEOUT;
    loop {
        let is_known =
            |route: &Route| matches!(route, Route::Here(_)) || (may_forward && matches!(route, Route::There(_)));
        if timeout_at(deadline, route.wait_for(is_known)).await.is_err() {
            let has_loaded = route.wait_for(|route| !matches!(route, Route::Loading));
            let _ = timeout_at(began + TIMEOUT_WHILE_LOADING, has_loaded).await;
            return None;
        }
        let address = match &*route.borrow() {
            Route::There(address) => address.clone(),
            _ => return None,
        };
        let connection = finder.connections.share((caller, address.clone()), Arc::default);

        let dial =
            async || Dialer::new(&address, &finder.token).map_err(drop)?.dial_without_token().await.map_err(drop);
        let dialled = tokio::select! {
            dialled = connection.get_or_try_init(dial) => dialled.cloned(),
            () = replaced(&mut route, &address) => continue,
        };
        match dialled {
            Ok(channel) => return Some(Upstream { channel, address, route, _connection: connection }),
            Err(()) => timeout_at(deadline, replaced(&mut route, &address)).await.ok()?,
        }
    }
}

impl Upstream {
    fn lost(&self) -> Status {
        Status::unavailable(format!("lost the leader at {}", self.address))
    }

    /// A leader that is frozen would never end the call, so it ends when another is elected.
    async fn pass_on(mut self, mut request: Request<Body>) -> Response<Body> {
        request.headers_mut().insert(FORWARDED, HeaderValue::from_static("1"));
        let answer = tokio::select! {
            answer = self.channel.clone().oneshot(request) => answer.ok(),
            () = replaced(&mut self.route, &self.address) => None,
        };
        match answer {
            None => self.lost().into_http(),
            Some(answer) if answer.headers().contains_key(Status::GRPC_STATUS) => answer.map(|_| Body::empty()),
            Some(answer) => answer.map(|body| self.relay(body)),
        }
    }

    fn relay(self, body: Body) -> Body {
        let frames = futures_util::stream::unfold(Some((self, body)), |state| async {
            let (mut upstream, mut body) = state?;
            let frame = tokio::select! {
                biased;
                frame = body.frame() => frame.and_then(Result::ok),
                () = replaced(&mut upstream.route, &upstream.address) => None,
            };
            let frame = frame.unwrap_or_else(|| {
                let mut trailers = HeaderMap::new();
                let _ = upstream.lost().add_header(&mut trailers);
                Frame::trailers(trailers)
            });
            let next = frame.is_data().then_some((upstream, body));
            Some((Ok::<_, Status>(frame), next))
        });
        Body::new(StreamBody::new(frames))
    }
}
