//! A control stream. Messages stay in order, as on TCP, but may be late, come twice, or from some moment on be lost.

use berth_proto::v1::{Order, report};
use std::collections::VecDeque;
use std::time::Duration;

pub enum Down {
    /// The call's answer, after which the agent may speak again.
    Accepted,
    Order(Box<Order>),
}

pub struct Connection {
    pub up: VecDeque<report::Kind>,
    pub down: VecDeque<Down>,
    pub controller: usize,
    pub term: u64,
    /// Nothing arrives in that direction before then.
    pub up_held_until: Duration,
    pub down_held_until: Duration,
    pub agent_has_left: bool,
    pub controller_has_left: bool,
}

impl Connection {
    pub fn new(controller: usize, term: u64) -> Connection {
        let (up, down, up_held_until, down_held_until) = Default::default();
        Connection {
            up,
            down,
            controller,
            term,
            up_held_until,
            down_held_until,
            agent_has_left: false,
            controller_has_left: false,
        }
    }
}
