//! The result of `tune`: default against tuned.

use serde::Serialize;
use std::fmt;
use turboquant_autotune::{Checked, Entry, Key};

#[derive(Serialize)]
pub struct Comparison(pub Vec<Row>);

#[derive(Serialize)]
pub struct Row {
    key: String,
    plan: String,
    default_us: Option<f64>,
    best_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    complete: Option<bool>,
    #[serde(flatten)]
    exhaustive: Option<Exhaustive>,
}

#[derive(Serialize)]
struct Exhaustive {
    exhaustive_plan: String,
    exhaustive_us: f64,
}

impl From<&Entry> for Row {
    fn from(entry: &Entry) -> Self {
        let Entry { key, plan, default_us, best_us, complete, .. } = *entry;
        Self {
            key: key.to_string(),
            plan: plan.to_string(),
            default_us,
            best_us,
            complete: Some(complete),
            exhaustive: None,
        }
    }
}

impl Row {
    pub fn checked(key: Key, checked: &Checked) -> Self {
        Self {
            key: key.to_string(),
            plan: checked.choice.plan.to_string(),
            default_us: Some(checked.default.median_us),
            best_us: Some(checked.tuned.median_us),
            complete: None,
            exhaustive: checked.searched.map(|(plan, timing)| Exhaustive {
                exhaustive_plan: plan.to_string(),
                exhaustive_us: timing.median_us,
            }),
        }
    }

    pub fn summary(&self) -> String {
        format!(
            "{} µs against the default's {}",
            number(self.best_us, 1),
            number(self.default_us, 1)
        )
    }

    fn speed_up(&self) -> Option<f64> {
        Some(self.default_us? / self.best_us?)
    }

    fn exhaustive_us(&self) -> Option<f64> {
        self.exhaustive.as_ref().map(|exhaustive| exhaustive.exhaustive_us)
    }
}

fn number(value: Option<f64>, decimals: usize) -> String {
    value.map_or("-".into(), |value| format!("{value:.decimals$}"))
}

impl Comparison {
    fn geometric_mean(&self, ratio: impl Fn(&Row) -> Option<f64>) -> Option<f64> {
        let logs: Vec<f64> = self.0.iter().filter_map(ratio).map(f64::ln).collect();
        (!logs.is_empty()).then(|| (logs.iter().sum::<f64>() / logs.len() as f64).exp())
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.0.iter().map(|row| row.key.len()).fold(3, usize::max);
        let excess = |time: fn(&Row) -> Option<f64>| {
            self.geometric_mean(|row| Some(time(row)? / row.exhaustive_us()?))
        };
        let excesses = excess(|row| row.best_us).zip(excess(|row| row.default_us));
        let mut line = |key: &str,
                        [default, tuned, speed_up, exhaustive]: [&str; 4],
                        plan: &str| {
            let exhaustive = excesses.map_or(String::new(), |_| format!("{exhaustive:>15}"));
            writeln!(f, "{key:width$}{default:>12}{tuned:>12}{speed_up:>10}{exhaustive}  {plan}")
        };
        line("key", ["default µs", "tuned µs", "speed-up", "exhaustive µs"], "plan")?;
        for row in &self.0 {
            let numbers = [
                number(row.default_us, 1),
                number(row.best_us, 1),
                number(row.speed_up(), 2),
                number(row.exhaustive_us(), 1),
            ];
            line(&row.key, numbers.each_ref().map(String::as_str), &row.plan)?;
        }
        write!(
            f,
            "geometric mean of the speed-ups: {}",
            number(self.geometric_mean(Row::speed_up), 3)
        )?;
        excesses.map_or(Ok(()), |(tuned, default)| {
            write!(f, "\nof the times over the exhaustive search's: {tuned:.3} tuned, {default:.3} default")
        })
    }
}
