//! Adds up what the members of a group have measured. A sum is null if any part is, since a part would pass for the whole.

use super::group::Group;
use super::timings::Timings;
use berth_model::{Member, Telemetry, Warning};
use berth_spec::load::J_PER_TOKEN;
use berth_spec::{BUILT_IN_METRICS, Metrics};

/// What one member's GPUs add.
struct Part<'a> {
    member: &'a Member,
    energy_j: Option<f64>,
    power_w: Option<f64>,
    memory_mib: Option<f64>,
    telemetry: Option<&'a Telemetry>,
}

fn rounded(value: Option<f64>) -> Option<f64> {
    value.map(|value| (value * 1e3).round() / 1e3)
}

impl<'a> Group<'a> {
    fn part(self, position: usize, timings: &Timings) -> (Part<'a>, Option<Warning>) {
        let member = &self.attempt.members[position];
        let end = member.end.as_deref();
        let metric = |name: &str| end?.metrics.iter().find(|metric| metric.name == name)?.value;
        let [_, energy_j, power_w, memory_mib] = BUILT_IN_METRICS.map(metric);
        let whole =
            Part { member, energy_j, power_w, memory_mib, telemetry: end.and_then(|end| end.telemetry.as_ref()) };
        if !self.follows_window(position) {
            return (whole, None);
        }
        let within = timings.within_window(self.attempt, position);
        let seconds =
            timings.window(self.attempt).map(|window| window.to_ms.saturating_sub(window.from_ms) as f64 / 1e3);
        let joules = energy_j.and(within.as_ref().and_then(|within| within.energy_j));
        let peak = within.and_then(|within| within.peak_memory_mib).zip(memory_mib);
        let warning = (energy_j.is_some() && joules.is_none()).then(|| {
            let why = "that was under a second or wasn't found, or a controller took over as the members ended";
            format!("{}: its energy can't be had for the stretch that is measured; {why}", self.name_of(position))
                .into()
        });
        let part = Part {
            energy_j: joules,
            power_w: joules.zip(seconds).map(|(joules, seconds)| joules / seconds),
            memory_mib: peak.map(|(within, whole)| whole.min(within as f64)),
            ..whole
        };
        (part, warning)
    }

    /// `metrics` and `telemetry` are the first member's, and become the group's. Gives the warnings.
    pub fn add_up(self, timings: &Timings, metrics: &mut Metrics, telemetry: &mut Telemetry) -> Vec<Warning> {
        let with_gpus = (0..self.attempt.members.len()).filter(|at| !self.attempt.members[*at].grants.is_empty());
        let (parts, warnings): (Vec<_>, Vec<_>) = with_gpus.map(|position| self.part(position, timings)).unzip();
        if parts.is_empty() {
            return Vec::new();
        }
        let sum = |value: fn(&Part<'_>) -> Option<f64>| parts.iter().map(value).sum::<Option<f64>>();
        let power_w = sum(|part| part.power_w);
        let totals = [sum(|part| part.energy_j), power_w, sum(|part| part.memory_mib)];
        metrics.extend(BUILT_IN_METRICS[1..].iter().map(|name| (*name).to_owned()).zip(totals.map(rounded)));
        for server in &self.spec.servers {
            let own = Vec::from_iter(parts.iter().filter(|part| part.member.server == server.name));
            let energy_j = own.iter().map(|part| part.energy_j).sum::<Option<f64>>().filter(|_| !own.is_empty());
            metrics.extend(server.energy_metric().map(|name| (name.to_owned(), rounded(energy_j))));
        }
        if self.spec.load.is_some() {
            let rate = timings.window(self.attempt).and_then(|window| window.output_tokens_per_s);
            let joules = power_w.zip(rate).map(|(watts, rate)| watts / rate).filter(|joules| joules.is_finite());
            metrics.insert(J_PER_TOKEN.to_owned(), joules);
        }

        let gpus: usize = parts.iter().map(|part| part.member.grants.len()).sum();
        let mean = |value: fn(&Telemetry) -> Option<f64>| {
            let weighted = |part: &Part<'_>| Some(value(part.telemetry?)? * part.member.grants.len() as f64);
            rounded(parts.iter().map(weighted).sum::<Option<f64>>().map(|sum| sum / gpus as f64))
        };
        telemetry.power_limit_w = mean(|it| it.power_limit_w);
        telemetry.mean_clock_mhz = mean(|it| it.mean_clock_mhz);
        telemetry.peak_temperature_c =
            parts.iter().filter_map(|part| part.telemetry?.peak_temperature_c).reduce(f64::max);
        telemetry.is_simulated = parts.iter().any(|part| part.telemetry.is_some_and(|it| it.is_simulated));
        warnings.into_iter().flatten().collect()
    }
}
