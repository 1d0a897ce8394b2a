//! How a program reaches a cluster: dialling, tokens, calls that outlast a controller's restart, and jobs' names.

mod calls;
mod dial;
mod id;
mod retry;
mod token;

pub use dial::{ConnectError, Connection, Dialer, SERVER_NAME, choose_tls_provider};
pub use id::Id;
pub use retry::{Api, BadRequest, Client, LocalCluster, Refused, leaves_doubt};
pub use token::{Token, fingerprint};
