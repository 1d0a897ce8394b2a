//! Which member's end is the attempt's. Once one fails the others follow, so the first cause must be told from those.

use super::group::Group;
use super::timings::Timings;
use berth_model::{MemberEnd, Outcome};

/// Two nodes' clocks are known to agree within this.
const MARGIN_MS: u64 = 100;

impl Group<'_> {
    /// Whether a support ended only once the first member had, as a worker does when its head is stopped.
    fn was_in_time(self, position: usize, first: &MemberEnd, timings: &Timings) -> bool {
        let margin = match first.outcome {
            Outcome::Cancelled | Outcome::Declined => return false,
            Outcome::Succeeded => -(MARGIN_MS as i64),
            // A client notices a server's death at once.
            _ => MARGIN_MS as i64,
        };
        let ends = timings.ended_at_ms(self.attempt, position).zip(timings.ended_at_ms(self.attempt, 0));
        self.attempt.members[position].is_support
            && ends.is_some_and(|(own, first)| own > first.saturating_add_signed(margin))
    }

    /// Gives the position of the member that has failed first, or of the first if none has. All must have ended.
    pub fn culprit(self, timings: &Timings, was_told_to_stop: bool) -> usize {
        let members = &self.attempt.members;
        let Some(first) = &members.first().end else { return 0 };
        let has_supports = self.has_supports();
        let weight = |position: usize, end: &MemberEnd| match end.outcome {
            // It may still run, so the point must not be tried again.
            Outcome::Forgotten => 0,
            // The others fail over the loss of a node, or over a stop, long before that is known.
            Outcome::NodeLost | Outcome::Fenced => 1,
            Outcome::Cancelled if was_told_to_stop => 2,
            Outcome::TimedOut if !has_supports => 3,
            Outcome::Declined => 6,
            Outcome::Cancelled => 7,
            _ if position == 0 && has_supports => 5,
            _ => 4,
        };
        let failures = members.iter().enumerate().filter_map(|(position, member)| {
            let end = member.end.as_deref().filter(|end| end.outcome != Outcome::Succeeded)?;
            let when = (timings.ended_at_ms(self.attempt, position).unwrap_or(0), end.finished_at_ms);
            (!self.was_in_time(position, first, timings)).then_some((weight(position, end), when, position))
        });
        failures.min().map_or(0, |(.., position)| position)
    }
}
