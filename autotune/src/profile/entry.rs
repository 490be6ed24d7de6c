//! One key's plan.

use crate::{Call, Key, Plan};
use serde::{Deserialize, Serialize};
use toml_edit::{Item, Table, Value};

/// The plan of one key.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Written")]
#[non_exhaustive]
pub struct Entry {
    /// What it is for.
    pub key: Key,
    /// The winner, which is the default unless one beat it by more than the noise.
    pub plan: Plan,
    /// The time of the heuristic's plan, in microseconds, if it was measured.
    pub default_us: Option<f64>,
    /// That of this plan.
    pub best_us: Option<f64>,
    /// Whether the search ended before its time did. If not, the next tuning takes it up again.
    pub complete: bool,
}

/// The key says which kind of plan it has.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    key: Key,
    plan: toml::Table,
    default_us: Option<f64>,
    best_us: Option<f64>,
    #[serde(default)]
    complete: bool,
}

impl TryFrom<Written> for Entry {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let Written { key, plan, default_us, best_us, complete } = written;
        key.cell().map_err(|error| error.to_string())?;
        let plan = match key.call {
            Call::Store => plan.try_into().map(Plan::Store),
            Call::Decode | Call::Prefill => plan.try_into().map(Plan::Attention),
        };
        let plan = plan.map_err(|error| format!("the plan of `{key}`: {}", error.message()))?;
        match [default_us, best_us]
            .into_iter()
            .flatten()
            .find(|time| !(time.is_finite() && *time >= 0.0))
        {
            Some(time) => Err(format!("expected microseconds as the times of `{key}`, got {time}")),
            None => Ok(Self { key, plan, default_us, best_us, complete }),
        }
    }
}

impl Entry {
    /// Sets its fields in `table`, whose comments stay.
    pub(super) fn write_to(&self, table: &mut Table) {
        let plan = match self.plan {
            Plan::Store(plan) => inline(plan),
            Plan::Attention(plan) => inline(plan),
        };
        let fields = [
            ("key", Some(inline(self.key))),
            ("plan", Some(plan)),
            ("default_us", self.default_us.map(Value::from)),
            ("best_us", self.best_us.map(Value::from)),
            ("complete", Some(self.complete.into())),
        ];
        for (name, value) in fields {
            let Some(mut value) = value else {
                table.remove(name);
                continue;
            };
            if let Some(old) = table.get(name).and_then(Item::as_value) {
                *value.decor_mut() = old.decor().clone();
            }
            table[name] = Item::Value(value);
        }
    }
}

fn inline(fields: impl Serialize) -> Value {
    let mut text = String::new();
    fields
        .serialize(toml::ser::ValueSerializer::new(&mut text))
        .expect("a key or plan has plain fields");
    text.parse().expect("that was TOML")
}
