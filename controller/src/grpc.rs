//! What the two gRPC services share: streams that end with their caller's token.

use crate::auth::{Caller, Role};
use crate::error::Error;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

pub type Rpc<T> = Result<T, Status>;
pub type Stream<T> = ReceiverStream<Rpc<T>>;

/// The sending end of a response stream. Its small buffer makes a slow reader hold up only its own call.
pub struct Sink<T>(mpsc::Sender<Rpc<T>>);

impl<T> Sink<T> {
    pub async fn send(&self, message: T) -> Rpc<()> {
        self.0.send(Ok(message)).await.map_err(|_| Status::cancelled("the caller has left"))
    }
}

/// Runs `produce` until it ends, or the caller leaves or loses its token.
pub fn stream<R, T: Send + 'static, F>(
    request: Request<R>,
    produce: impl FnOnce(R, Role, Sink<T>) -> F,
) -> Rpc<Response<Stream<T>>>
where
    F: Future<Output = Rpc<()>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(1);
    let caller = Caller::of(&request)?;
    let producing = produce(request.into_inner(), caller.role.clone(), Sink(sender.clone()));
    tokio::spawn(async move {
        let result = tokio::select! {
            biased;
            status = caller.revoked() => Err(status),
            result = producing => result,
            () = sender.closed() => Ok(()),
        };
        if let Err(status) = result {
            let _ = sender.send(Err(status)).await;
        }
    });
    Ok(Response::new(ReceiverStream::new(receiver)))
}

pub fn store_failed(error: anyhow::Error) -> Status {
    Error::Store(error).into()
}

pub fn broke_off() -> Status {
    Status::cancelled("the upload broke off")
}
