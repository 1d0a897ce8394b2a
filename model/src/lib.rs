//! What all parts of Berth speak of, and the words in which users are told of it. No I/O, and no protobuf.

mod attempt;
mod charge;
mod event;
mod ids;
mod job;
mod member;
mod node;
mod reason;
mod state;
pub mod text;
mod waiting;
mod warning;

pub use attempt::{Attempt, Metric, Telemetry};
pub use charge::Charge;
pub use event::{Action, Actor, Event, News, Usage};
pub use ids::{AllocationId, AttemptId, JobId, LogId, NodeName, Owner, PointId, Target, WARMUP_POINT};
pub use job::{Answer, Halt, JobRecord, Limit, Notify, Overrides, PointRecord, Progress, Rival, Stopping};
pub use member::{Endpoint, Grant, Member, MemberEnd, Members, Outputs, Share, Task, TaskName};
pub use node::{Condition, Enforced, GpuInfo, Inventory, Link, NodeRecord, Place, Site};
pub use reason::{Explanation, Reason};
pub use state::{Counts, Outcome, State};
pub use waiting::Waiting;
pub use warning::Warning;
