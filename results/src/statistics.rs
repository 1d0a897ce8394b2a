//! What the repeats of a measurement come to, and how sure a difference between two sets of them is.

use statrs::distribution::{ContinuousCDF, StudentsT};

const CONFIDENCE: f64 = 0.95;

#[derive(Clone, Copy)]
pub struct Sample {
    pub mean: f64,
    count: f64,
    /// It has no value for a single run.
    variance: Option<f64>,
}

impl Sample {
    pub fn of(values: &[f64]) -> Option<Sample> {
        let count = values.len() as f64;
        // Measured from the first value, so that equal values give exactly that value and no deviation.
        let first = values.first()?;
        let mean = first + values.iter().map(|value| value - first).sum::<f64>() / count;
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0);
        mean.is_finite().then_some(Sample { mean, count, variance: Some(variance).filter(|it| it.is_finite()) })
    }

    pub fn deviation(self) -> Option<f64> {
        self.variance.map(f64::sqrt)
    }

    fn variance_of_mean(self) -> Option<f64> {
        Some(self.variance? / self.count)
    }
}

/// How one metric differs between two settings. The last three need repeats on both sides.
#[derive(Clone, Copy, Default)]
pub struct Change {
    pub base: Option<f64>,
    pub new: Option<f64>,
    pub ratio: Option<f64>,
    pub low: Option<f64>,
    pub high: Option<f64>,
    pub p: Option<f64>,
}

impl Change {
    pub(crate) fn between(base: &[f64], new: &[f64]) -> Change {
        let (base, new) = (Sample::of(base), Sample::of(new));
        let mut change = Change { base: base.map(|it| it.mean), new: new.map(|it| it.mean), ..Change::default() };
        if let Some((base, new)) = base.zip(new) {
            // No failed request before and none after is no change.
            change.ratio =
                Some(if new.mean == base.mean { 1.0 } else { new.mean / base.mean }).filter(|it| it.is_finite());
            change.add_test(base, new);
        }
        change
    }

    /// The interval is Fieller's, with Welch's degrees of freedom. So it leaves out 1 exactly when p is below 0.05.
    fn add_test(&mut self, base: Sample, new: Sample) {
        let Some((of_base, of_new)) = base.variance_of_mean().zip(new.variance_of_mean()) else { return };
        let variance = of_base + of_new;
        if variance == 0.0 {
            (self.low, self.high) = (self.ratio, self.ratio);
            self.p = (new.mean != base.mean).then_some(0.0);
            return;
        }
        let part = |own: f64, sample: Sample| (own / variance).powi(2) / (sample.count - 1.0);
        let Ok(student) = StudentsT::new(0.0, 1.0, 1.0 / (part(of_base, base) + part(of_new, new))) else { return };
        self.p = Some(2.0 * student.sf((new.mean - base.mean).abs() / variance.sqrt()));

        let t_squared = student.inverse_cdf((1.0 + CONFIDENCE) / 2.0).powi(2);
        let ratio = new.mean / base.mean;
        let [relative_base, relative_new] = [of_base, of_new].map(|it| t_squared * it / base.mean.powi(2));
        // Otherwise the base may well be 0, and the ratio has no bound.
        if relative_base < 1.0 {
            let reach = (relative_base * ratio.powi(2) + relative_new * (1.0 - relative_base)).sqrt();
            [self.low, self.high] = [ratio - reach, ratio + reach].map(|end| Some(end / (1.0 - relative_base)));
        }
    }
}
