//! The agent's side of the protocol: what it is told, what it has yet to tell, and what it sends.

pub mod ledger;
pub(crate) mod pace;
pub(crate) mod shipping;
pub(crate) mod snapshots;
pub(crate) mod state;
pub(crate) mod tunnel;
