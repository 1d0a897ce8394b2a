//! One row's metrics.

use serde_json::Value;

/// Only the values that exist take room, since each point may have metrics of its own.
#[derive(Clone, Default)]
pub struct Numbers {
    /// In ascending order.
    columns: Vec<u32>,
    values: Vec<f64>,
}

impl Numbers {
    pub fn get(&self, column: usize) -> Option<f64> {
        self.columns.binary_search(&(column as u32)).ok().map(|at| self.values[at])
    }

    pub fn set(&mut self, column: usize, value: Option<f64>) {
        match (self.columns.binary_search(&(column as u32)), value) {
            (Ok(at), Some(value)) => self.values[at] = value,
            (Ok(at), None) => {
                self.columns.remove(at);
                self.values.remove(at);
            }
            (Err(at), Some(value)) => {
                self.columns.insert(at, column as u32);
                self.values.insert(at, value);
            }
            (Err(_), None) => {}
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, f64)> {
        self.columns.iter().map(|column| *column as usize).zip(self.values.iter().copied())
    }
}

impl FromIterator<(usize, Option<f64>)> for Numbers {
    fn from_iter<I: IntoIterator<Item = (usize, Option<f64>)>>(values: I) -> Self {
        let mut numbers = Numbers::default();
        for (column, value) in values {
            numbers.set(column, value);
        }
        numbers.columns.shrink_to_fit();
        numbers.values.shrink_to_fit();
        numbers
    }
}

/// A whole number has no `.0`.
pub fn json_number(number: Option<f64>) -> Value {
    match number {
        Some(number) if number.fract() == 0.0 && number.abs() < 9e15 => (number as i64).into(),
        number => number.into(),
    }
}
