//! Bounds on what is reported and stored of an attempt. A job's text reaches reasons and warnings in many ways, so they
//! are cut here, once, and not where each is made.

use crate::v1::{Attempt, AttemptEnded, Metric, Telemetry};

const REASON_BYTES: usize = 8 << 10;
const LINE_BYTES: usize = 1 << 10;
const LINES_BYTES: usize = 32 << 10;
const PATH_BYTES: usize = 4 << 10;
const NAME_BYTES: usize = 512;
/// More than a job's declared, built-in and `metrics.json` metrics together.
const METRICS: usize = 600;

/// Cuts out the middle, since a message starts with its subject and ends with its cause.
pub fn shorten(text: &mut String, most: usize) {
    const GAP: &str = "…";
    if text.len() > most {
        let half = most.saturating_sub(GAP.len()) / 2;
        let middle = text.floor_char_boundary(half)..text.ceil_char_boundary(text.len() - half);
        text.replace_range(middle, GAP);
        text.shrink_to_fit();
    }
}

pub fn shorten_reason(reason: &mut String) {
    shorten(reason, REASON_BYTES);
}

fn shorten_lines(lines: &mut Vec<String>) {
    let (total, mut bytes) = (lines.len(), 0);
    lines.retain_mut(|line| {
        shorten(line, LINE_BYTES);
        bytes += line.len() + 1;
        bytes <= LINES_BYTES
    });
    if lines.len() < total {
        // This makes room for the count, so that cutting again changes nothing.
        let mut bytes: usize = lines.iter().map(|line| line.len() + 1).sum();
        while bytes + 64 > LINES_BYTES
            && let Some(line) = lines.pop()
        {
            bytes -= line.len() + 1;
        }
        lines.push(format!("and {} more", total - lines.len()));
    }
}

fn bound_figures(metrics: &mut Vec<Metric>, telemetry: Option<&mut Telemetry>) {
    metrics.retain(|metric| metric.name.len() <= NAME_BYTES);
    metrics.truncate(METRICS);
    if let Some(telemetry) = telemetry {
        shorten(&mut telemetry.driver, NAME_BYTES);
        shorten(&mut telemetry.git_commit, NAME_BYTES);
    }
}

impl AttemptEnded {
    pub fn bound(&mut self) {
        shorten_reason(&mut self.reason);
        shorten_lines(&mut self.warnings);
        shorten_lines(&mut self.outputs_left_out);
        bound_figures(&mut self.metrics, self.telemetry.as_mut());
        for unit in self.units.values_mut() {
            shorten(unit, NAME_BYTES);
        }
    }
}

impl Attempt {
    pub fn bound(&mut self) {
        shorten_reason(&mut self.reason);
        shorten_lines(&mut self.warnings);
        shorten_lines(&mut self.outputs_left_out);
        shorten(&mut self.output_dir, PATH_BYTES);
        shorten(&mut self.address, NAME_BYTES);
        shorten(&mut self.gpu_model, NAME_BYTES);
        bound_figures(&mut self.metrics, self.telemetry.as_mut());
    }

    /// Keeps only what says where its files are, when it ran and how it ended.
    pub fn drop_details(&mut self) {
        self.metrics = Vec::new();
        self.warnings = Vec::new();
        self.telemetry = None;
        self.address = String::new();
        self.outputs_left_out.truncate(1);
        for text in self.outputs_left_out.iter_mut().chain([&mut self.reason]) {
            shorten(text, 60);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use prost::Message;

    #[test]
    fn an_attempt_of_any_size_fits_a_record_and_keeps_the_ends_of_its_text() {
        let long = format!("start {} end", "é".repeat(20_000));
        let metric = Metric { name: "m".repeat(NAME_BYTES), value: Some(1.0) };
        let mut attempt = Attempt {
            reason: long.clone(),
            warnings: vec![long.clone(); 300],
            outputs_left_out: vec![String::new(); 100_000],
            output_dir: long,
            metrics: vec![metric; 1000],
            ..Attempt::default()
        };
        attempt.bound();
        assert!(attempt.encoded_len() < 480 << 10, "{}", attempt.encoded_len());
        assert!(attempt.warnings[0].starts_with("start é") && attempt.warnings[0].ends_with("é end"));
        assert_eq!(attempt.warnings.last().unwrap(), &format!("and {} more", 301 - attempt.warnings.len()));
        let once = attempt.clone();
        attempt.bound();
        assert_eq!(attempt, once);
    }
}
