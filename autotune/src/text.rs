//! Serde for values that are written as they are typed.

use crate::trial::{Batch, Data, Heads};
use serde::de::{DeserializeOwned, IntoDeserializer};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::{fmt::Display, str::FromStr};

/// Writes a value as its text.
pub fn serialize<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

/// Parses a value from its text.
pub fn deserialize<'de, T: FromStr<Err: Display>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
}

/// The same two for a format in a stored file.
pub mod format {
    pub use super::serialize;
    use serde::{Deserialize, Deserializer, de};
    use turboquant_core::Format;

    /// Parses a format from its name.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Format, D::Error> {
        Format::from_stored_name(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// The variant of an enum that has this name, in either case.
pub fn variant<T: DeserializeOwned>(name: &str) -> Result<T, de::value::Error> {
    T::deserialize(name.trim().to_lowercase().into_deserializer())
}

macro_rules! as_text {
    ($($value:ty),+) => {$(
        impl Serialize for $value {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serialize(self, serializer)
            }
        }

        impl<'de> Deserialize<'de> for $value {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserialize(deserializer)
            }
        }
    )+};
}

as_text!(Batch, Data, Heads);
