//! Who has signed in. A session's key travels in a header and never in a cookie, which the browser would also send to
//! any other port of the host, such as that of a job's own server.

use super::cache::{Cache, Json};
use super::problem::problem;
use crate::output;
use anyhow::Result;
use berth_client::{Client, Dialer, Refused, fingerprint};
use http::StatusCode;
use lru::LruCache;
use serde_json::json;
use std::cell::RefCell;
use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

const MAX_SESSIONS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
const SESSION_LASTS: Duration = Duration::from_secs(30 * 24 * 3600);

/// Secrets are looked up by their hash, so that the time which that takes tells nothing about them.
type Hash = [u8; 32];

/// The holder of one token, in however many tabs and browsers.
pub struct Viewer {
    pub client: Client,
    pub cache: Cache,
}

enum Entrance {
    /// Whoever has the link acts as the user who has started `ctl web`.
    Link {
        viewer: Rc<Viewer>,
        origin: String,
        key: RefCell<Hash>,
    },
    Tokens {
        controllers: String,
        viewers: RefCell<HashMap<Hash, Weak<Viewer>>>,
    },
}

pub struct Sessions {
    entrance: Entrance,
    open: RefCell<LruCache<Hash, (Rc<Viewer>, Instant)>>,
}

impl Viewer {
    fn new(client: Client) -> Rc<Viewer> {
        Rc::new(Viewer { client, cache: Cache::default() })
    }

    /// It fails once the token is revoked, also where an answer is kept or shared.
    pub async fn caller(&self) -> Result<Json> {
        let ask = async || self.client.caller().await.map(|it| json!({"name": it.name, "is_admin": it.is_admin}));
        self.cache.get("caller", String::new(), ask).await
    }
}

fn print_link(origin: &str) -> Result<Hash> {
    let key = berth_host::random_id()?;
    output::line(format!("{origin}/#key={key}"))?;
    Ok(fingerprint(key.as_bytes()))
}

fn not_signed_in(message: impl ToString) -> anyhow::Error {
    problem(StatusCode::UNAUTHORIZED, message)
}

impl Sessions {
    fn new(entrance: Entrance) -> Sessions {
        Sessions { entrance, open: RefCell::new(LruCache::unbounded()) }
    }

    pub fn for_one(client: Client, origin: String) -> Result<Sessions> {
        let key = print_link(&origin)?.into();
        Ok(Sessions::new(Entrance::Link { viewer: Viewer::new(client), origin, key }))
    }

    pub fn for_a_lab(controllers: String) -> Sessions {
        Sessions::new(Entrance::Tokens { controllers, viewers: RefCell::default() })
    }

    pub fn takes_tokens(&self) -> bool {
        matches!(self.entrance, Entrance::Tokens { .. })
    }

    async fn admit(&self, secret: &str) -> Result<Rc<Viewer>> {
        let hash = fingerprint(secret.as_bytes());
        match &self.entrance {
            Entrance::Link { viewer, origin, key } if *key.borrow() == hash => {
                // The old key is void even if the next link can't be printed.
                key.replace(print_link(origin).unwrap_or_default());
                Ok(viewer.clone())
            }
            Entrance::Link { .. } => {
                Err(not_signed_in("this link has been used: open the last one that `ctl web` has printed"))
            }
            Entrance::Tokens { controllers, viewers } => {
                let client = Client::new(Dialer::new(controllers, secret).map_err(not_signed_in)?, output::note);
                client
                    .caller()
                    .await
                    .map_err(|error| if error.is::<Refused>() { not_signed_in(error) } else { error })?;
                let mut viewers = viewers.borrow_mut();
                viewers.retain(|_, viewer| viewer.strong_count() > 0);
                let viewer = viewers.get(&hash).and_then(Weak::upgrade).unwrap_or_else(|| Viewer::new(client));
                viewers.insert(hash, Rc::downgrade(&viewer));
                Ok(viewer)
            }
        }
    }

    /// `secret` is the link's key, or a token. It gives the session's key.
    pub async fn sign_in(&self, secret: &str) -> Result<String> {
        let viewer = self.admit(secret.trim()).await?;
        let key = berth_host::random_id()?;
        let mut open = self.open.borrow_mut();
        if open.len() >= MAX_SESSIONS.get() {
            open.pop_lru();
        }
        open.put(fingerprint(key.as_bytes()), (viewer, Instant::now()));
        Ok(key)
    }

    pub fn sign_out(&self, key: &str) {
        self.open.borrow_mut().pop(&fingerprint(key.as_bytes()));
    }

    pub fn find(&self, key: &str) -> Result<Rc<Viewer>> {
        match self.open.borrow_mut().get(&fingerprint(key.as_bytes())) {
            Some((viewer, began)) if began.elapsed() < SESSION_LASTS => Ok(viewer.clone()),
            _ => Err(not_signed_in("you aren't signed in")),
        }
    }
}
