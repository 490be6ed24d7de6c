//! A format for each of a model's layers, and the file that holds one.

use super::name::Named;
use super::{Format, FormatBuilder, FormatError};
use crate::file::{read_text, write_whole};
use serde::Deserialize;
use std::path::Path;
use std::{fmt, io, str::FromStr};

/// Layers at each end of a model that count as its boundary.
const BOUNDARY_LAYERS: usize = 2;
const FILE_VERSION: i64 = 1;

/// The formats of a whole model: one for all layers, another for its first and last two, or one for
/// each.
///
/// ```
/// use turboquant_core::{Format, ModelFormat};
///
/// let layers = "vllm-4bit+boundary=exact".parse::<ModelFormat>()?.layers(8)?;
/// assert_eq!(layers[1].keys().bits(), 16.0);
/// assert_eq!(layers[2], "vllm-4bit".parse::<Format>()?);
/// # Ok::<(), turboquant_core::FormatError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelFormat(Layers);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Layers {
    Rule { inner: Format, boundary: Option<Format> },
    Each(Vec<Format>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    format: Option<String>,
    layers: Option<Vec<String>>,
}

impl ModelFormat {
    /// These formats, for a model of as many layers.
    pub fn per_layer(formats: Vec<Format>) -> Self {
        Self(Layers::Each(formats))
    }

    pub(super) fn named(Named { format, boundary }: Named) -> Result<Self, FormatError> {
        let with_codecs =
            |[keys, values]: [_; 2]| format.recent().to_builder().keys(keys).values(values);
        let boundary = boundary.map(|codecs| with_codecs(codecs).build()).transpose()?;
        Ok(Self(Layers::Rule { inner: format, boundary }))
    }

    /// The format of each of `count` layers.
    ///
    /// # Errors
    /// If it lists another number of layers.
    pub fn layers(&self, count: usize) -> Result<Vec<Format>, FormatError> {
        match &self.0 {
            Layers::Rule { inner, boundary } => {
                let is_boundary = |layer: usize| layer.min(count - 1 - layer) < BOUNDARY_LAYERS;
                let of_layer = |layer| boundary.filter(|_| is_boundary(layer)).unwrap_or(*inner);
                Ok((0..count).map(of_layer).collect())
            }
            Layers::Each(formats) if formats.len() == count => Ok(formats.clone()),
            Layers::Each(formats) => {
                Err(FormatError::Layers { expected: count, given: formats.len() })
            }
        }
    }

    /// Whether the GPU kernels can store and read every layer.
    pub fn is_fused(&self) -> bool {
        match &self.0 {
            Layers::Rule { inner, boundary } => {
                boundary.iter().chain([inner]).all(Format::is_fused)
            }
            Layers::Each(formats) => formats.iter().all(Format::is_fused),
        }
    }

    /// The format of that name, or else the one in that file.
    ///
    /// # Errors
    /// If it is neither.
    pub fn open(name_or_path: &str) -> Result<Self, FormatError> {
        name_or_path.parse().or_else(|error| {
            let path = Path::new(name_or_path);
            let is_toml = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml"));
            if is_toml || path.exists() { Self::load(path) } else { Err(error) }
        })
    }

    /// Reads a format file.
    ///
    /// # Errors
    /// If it is missing or malformed, or of a later version.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, FormatError> {
        let path = path.as_ref();
        let read = || Self::from_toml(&read_text(path).map_err(|error| error.to_string())?);
        read().map_err(|reason| FormatError::File { path: path.to_owned(), reason })
    }

    fn from_toml(text: &str) -> Result<Self, String> {
        let mut table = text.parse::<toml::Table>().map_err(|error| error.to_string())?;
        match table.remove("version") {
            Some(toml::Value::Integer(FILE_VERSION)) => {}
            Some(other) => {
                return Err(format!("this release reads version {FILE_VERSION}, not {other}"));
            }
            None => return Err(format!("it lacks the line `version = {FILE_VERSION}`")),
        }
        match table.try_into().map_err(|error| error.to_string())? {
            File { format: Some(name), layers: None } => {
                let named = Named::parse(&name, FormatBuilder::build_without_idle_settings);
                named.and_then(Self::named).map_err(|error| error.to_string())
            }
            File { format: None, layers: Some(names) } => {
                let parse = |(layer, name): (usize, &String)| {
                    Format::from_stored_name(name)
                        .map_err(|error| format!("layer {layer}: {error}"))
                };
                names.iter().enumerate().map(parse).collect::<Result<_, _>>().map(Self::per_layer)
            }
            _ => Err("expected either `format` or `layers`".into()),
        }
    }

    /// Writes a format file, whole or not at all.
    ///
    /// # Errors
    /// If it cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let body = match &self.0 {
            Layers::Rule { .. } => format!("format = \"{self}\""),
            Layers::Each(formats) => {
                let line = |(layer, format)| format!("    \"{format}\", # {layer}\n");
                format!("layers = [\n{}]", formats.iter().enumerate().map(line).collect::<String>())
            }
        };
        write_whole(path.as_ref(), format!("version = {FILE_VERSION}\n{body}\n"))
    }
}

impl Default for ModelFormat {
    /// `k4v4` in every layer.
    fn default() -> Self {
        Format::default().into()
    }
}

impl From<Format> for ModelFormat {
    fn from(format: Format) -> Self {
        Self(Layers::Rule { inner: format, boundary: None })
    }
}

impl FromStr for ModelFormat {
    type Err = FormatError;

    /// Takes what [`Format`] does, and the setting `+boundary=exact`, `8`, `none` or a format's name.
    fn from_str(name: &str) -> Result<Self, FormatError> {
        Self::named(Named::parse(name, FormatBuilder::build)?)
    }
}

impl fmt::Display for ModelFormat {
    /// A name that parses to it, or `per-layer`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Layers::Rule { inner, boundary } => {
                let boundary = boundary.map(|format| [format.keys(), format.values()]);
                Named { format: inner, boundary }.fmt(f)
            }
            Layers::Each(_) => f.pad("per-layer"),
        }
    }
}
