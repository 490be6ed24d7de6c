//! Format names, both ways.

use super::{Codec, Format, FormatError, Preset};
use std::{fmt, str::FromStr};

fn width_name(format: &Format) -> String {
    format!("k{}v{}", format.keys.bits(), format.values.bits())
}

/// Presets come first, so that they win a tie for the nearest name.
fn named_formats() -> impl Iterator<Item = (String, Format)> {
    let presets = Preset::all().iter().map(|preset| (preset.name.clone(), preset.format));
    let by_width = Codec::by_width()
        .flat_map(|keys| Codec::by_width().map(move |values| Format::new(keys, values)))
        .map(|format| (width_name(&format), format));
    presets.chain(by_width)
}

impl FromStr for Format {
    type Err = FormatError;

    /// Takes a preset's name or any `k<bits>v<bits>`, in either case.
    fn from_str(name: &str) -> Result<Self, FormatError> {
        let wanted = name.trim().to_lowercase().replace(',', ".");
        let (nearest, format) = named_formats()
            .min_by_key(|(known, _)| strsim::damerau_levenshtein(known, &wanted))
            .expect("there are named formats");
        if nearest == wanted {
            Ok(format)
        } else {
            Err(FormatError::UnknownName { name: name.to_owned(), nearest })
        }
    }
}

impl fmt::Display for Format {
    /// Its name, with a `+` after the widths if no name gives these settings.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match named_formats().find(|(_, format)| format == self) {
            Some((name, _)) => f.pad(&name),
            None => f.pad(&(width_name(self) + "+")),
        }
    }
}
