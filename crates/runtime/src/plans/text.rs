//! Values that are written as they are typed.

#![allow(missing_docs, reason = "the macro documents no function")]

use serde::de::{self, DeserializeOwned, IntoDeserializer};
use turboquant_core::Format;

serde_with::serde_conv!(
    /// A format by its name, as any release may have stored it.
    pub StoredFormat,
    Format,
    |format: &Format| format.to_string(),
    |name: String| Format::from_stored_name(&name)
);

/// The variant of an enum that has this name, in either case.
pub fn variant<T: DeserializeOwned>(name: &str) -> Result<T, de::value::Error> {
    T::deserialize(name.trim().to_lowercase().into_deserializer())
}
