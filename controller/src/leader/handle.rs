//! The way from a call to the leader's task.

use super::{Command, Leader, Live, Reply};
use crate::error::{Answer, Error};
use std::sync::Arc;
use tokio::sync::{mpsc, oneshot, watch};

/// Where calls go.
pub enum Route {
    Here(Inbox),
    /// They go to the controller at this address.
    There(String),
    /// This controller has been elected, and is reading the store.
    Loading,
    /// They can go nowhere, for this cause.
    Nowhere(String),
}

impl Route {
    /// A standby has none, since it passes calls on.
    pub fn obstacle(&self) -> Option<String> {
        self.inbox().err().filter(|error| matches!(error, Error::NoLeader(_))).map(|error| error.to_string())
    }

    fn inbox(&self) -> Answer<&Inbox> {
        match self {
            Route::Here(inbox) => Ok(inbox),
            Route::There(address) => Err(Error::LeaderOutOfReach(address.clone())),
            Route::Loading => Err(Error::NoLeader("this one is taking over".to_owned())),
            Route::Nowhere(why) => Err(Error::NoLeader(why.clone())),
        }
    }
}

/// It leads to one term's leader, and fails once that is over.
#[derive(Clone)]
pub struct Inbox {
    pub commands: mpsc::Sender<Command>,
    /// It gets the cause, if a step ends the term.
    pub failure: watch::Receiver<Option<String>>,
}

impl Inbox {
    pub async fn send(&self, command: Command) -> Answer<()> {
        self.commands.send(command).await.map_err(|_| Error::Deposed(None))
    }

    pub async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Answer<T> {
        let (reply, answer) = oneshot::channel();
        self.send(command(reply)).await?;
        if let Ok(answer) = answer.await {
            return answer;
        }
        // Only the end of the term leaves a command unanswered.
        let cause = self.failure.clone().wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone());
        Err(Error::Deposed(cause))
    }

    pub async fn inspect<T: Send + 'static>(&self, look: impl FnOnce(&Leader) -> T + Send + 'static) -> Answer<T> {
        self.ask(|reply| Command::Inspect(Box::new(move |leader| _ = reply.send(Ok(look(leader)))))).await
    }
}

/// It leads to whichever term this controller has at the time.
#[derive(Clone)]
pub struct LeaderHandle {
    pub route: watch::Sender<Route>,
    pub live: Arc<Live>,
}

impl Default for LeaderHandle {
    fn default() -> LeaderHandle {
        let route = watch::Sender::new(Route::Nowhere("this one has only just started".to_owned()));
        LeaderHandle { route, live: Arc::default() }
    }
}

impl LeaderHandle {
    pub fn inbox(&self) -> Answer<Inbox> {
        self.route.borrow().inbox().cloned()
    }

    /// A client's call also keeps an on-demand cluster from counting as idle.
    pub fn inbox_for_client(&self) -> Answer<Inbox> {
        self.live.note_call();
        self.inbox()
    }

    pub async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Answer<T> {
        self.inbox_for_client()?.ask(command).await
    }

    pub async fn inspect<T: Send + 'static>(&self, look: impl FnOnce(&Leader) -> T + Send + 'static) -> Answer<T> {
        self.inbox_for_client()?.inspect(look).await
    }
}
