//! The moment between two jobs on a GPU, in which one look serves the first one's end and the next one's start. No I/O.

use super::device::Look;
use std::time::Duration;

/// No program gets onto a GPU in less, so a look that is this old misses no more than a new one would.
const LONGEST: Duration = Duration::from_millis(20);

/// Its times are on the clock that counts from boot.
#[derive(Default)]
pub(super) struct Lull {
    began: Option<Duration>,
    last_look: Option<Look>,
}

impl Lull {
    /// Nothing of the last job has touched the GPU since then.
    pub fn begin(&mut self, at: Duration) {
        self.began = Some(at);
    }

    /// A setting has been changed, so only later looks count.
    pub fn disturb(&mut self, now: Duration) {
        self.began = self.began.and(Some(now));
    }

    pub fn end(&mut self) {
        self.began = None;
    }

    pub fn note(&mut self, look: &Look) {
        let is_empty = look.reading.as_ref().is_ok_and(|reading| reading.processes.is_empty());
        self.last_look = is_empty.then(|| look.clone());
    }

    /// Gives a look that is as good as a new one, if there is one.
    pub fn look(&self, now: Duration) -> Option<Look> {
        let began = self.began.filter(|began| now < *began + LONGEST)?;
        self.last_look.clone().filter(|look| look.asked_at >= began)
    }
}

#[test]
fn a_look_serves_again_only_if_nothing_can_have_changed_since() {
    use super::device::{GpuProcess, Reading};
    let ms = Duration::from_millis;
    let look =
        |at, processes| Look { reading: Ok(Reading { processes, ..Reading::default() }), ..Look::failed(ms(at), "") };
    let mut lull = Lull::default();
    lull.note(&look(101, Vec::new()));
    assert!(lull.look(ms(102)).is_none(), "the job may still be running");
    lull.begin(ms(100));
    assert!(lull.look(ms(119)).is_some() && lull.look(ms(120)).is_none());
    lull.disturb(ms(103));
    lull.note(&look(102, Vec::new()));
    assert!(lull.look(ms(104)).is_none(), "it may have the job's power limit");
    lull.note(&look(104, vec![GpuProcess::default()]));
    assert!(lull.look(ms(105)).is_none());
    lull.note(&look(105, Vec::new()));
    lull.end();
    lull.disturb(ms(105));
    assert!(lull.look(ms(106)).is_none());
}
