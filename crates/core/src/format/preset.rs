//! The named formats of `configs/formats.toml`.

use super::name::Named;
use super::{Codec, Format, ModelFormat};
use serde::Deserialize;
use std::sync::LazyLock;

/// A format with a name.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Preset {
    /// What `--format` and [`str::parse`] take.
    pub name: String,
    /// When to choose it.
    pub summary: String,
    pub(super) format: Format,
    pub(super) boundary: Option<[Codec; 2]>,
}

impl Preset {
    /// The format of each layer.
    pub fn format(&self) -> ModelFormat {
        ModelFormat::named(Named { format: self.format, boundary: self.boundary })
            .expect("the embedded presets are valid")
    }

    /// Every preset, the default first.
    pub fn all() -> &'static [Self] {
        #[derive(Deserialize)]
        struct File {
            preset: Vec<Preset>,
        }
        static PRESETS: LazyLock<File> = LazyLock::new(|| {
            toml::from_str(include_str!(concat!(env!("OUT_DIR"), "/formats.toml")))
                .expect("the embedded presets are valid")
        });
        &PRESETS.preset
    }
}
