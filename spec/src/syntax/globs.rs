//! Patterns of paths, matched one directory at a time.
//!
//! `glob::Pattern` takes exponential time to match a whole path in that way, so it is given only single names.

use glob::{MatchOptions, Pattern};

/// The kernel's limit on a path.
pub const MAX_PATH_BYTES: usize = 4 << 10;

/// What stands between two slashes.
#[derive(Debug)]
pub enum Step {
    Name(String),
    Wildcard(Pattern),
    /// `**`.
    AnyDepth,
}

impl Step {
    /// With `hides_dots`, as in a shell, no wildcard matches the dot that starts a name.
    pub fn matches(&self, name: &str, hides_dots: bool) -> bool {
        let options = MatchOptions { require_literal_leading_dot: hides_dots, ..MatchOptions::new() };
        match self {
            Step::Name(own) => own == name,
            Step::Wildcard(pattern) => pattern.matches_with(name, options),
            Step::AnyDepth => !(hides_dots && name.starts_with('.')),
        }
    }
}

#[derive(Debug)]
pub struct Glob {
    /// An absolute pattern starts with an empty name.
    pub steps: Vec<Step>,
}

impl Glob {
    pub fn new(pattern: &str) -> Result<Glob, String> {
        if pattern.len() > MAX_PATH_BYTES {
            return Err("the pattern is longer than the limit of 4 KiB".to_owned());
        }
        let step = |text: &str| match text {
            "**" => Ok(Step::AnyDepth),
            _ if text.contains(['*', '?', '[']) => {
                Pattern::new(text).map(Step::Wildcard).map_err(|error| error.msg.to_owned())
            }
            _ => Ok(Step::Name(text.to_owned())),
        };
        Ok(Glob { steps: pattern.split('/').map(step).collect::<Result<_, _>>()? })
    }

    pub fn matches(&self, path: &str) -> bool {
        self.steps_left_after(path) == Some(0)
    }

    /// If the start of the pattern matches all of the path, the fewest steps that then remain.
    pub(crate) fn steps_left_after(&self, path: &str) -> Option<usize> {
        // Each is a number of steps that can match the names so far, in ascending order.
        let mut reached = vec![0];
        for name in path.split('/') {
            let mut next = Vec::new();
            let mut untried = 0;
            for from in reached {
                if from < untried {
                    continue;
                }
                for (at, step) in self.steps.iter().enumerate().skip(from) {
                    untried = at + 1;
                    if let Step::AnyDepth = step {
                        next.extend([at, at + 1]);
                    } else {
                        next.extend(step.matches(name, false).then_some(at + 1));
                        break;
                    }
                }
            }
            next.dedup();
            reached = next;
        }
        reached.last().map(|steps| self.steps.len() - steps)
    }
}
