//! Format names, both ways: a base, and then `+setting=value` for each setting that differs from it.

use super::{Codec, DEFAULT_AGE, Format, FormatBuilder, FormatError, Preset, RotationKind};
use std::sync::LazyLock;
use std::{fmt, str::FromStr};

const ROTATIONS: [(&str, RotationKind); 3] = [
    ("signed-hadamard", RotationKind::SignedHadamard),
    ("hadamard", RotationKind::Hadamard),
    ("dense", RotationKind::Dense),
];
const SWITCH: [(&str, bool); 4] = [("on", true), ("off", false), ("true", true), ("false", false)];

/// The item of that name, however it was typed, or else the nearest name.
pub(super) fn look_up<T>(
    name: &str,
    known: impl IntoIterator<Item = (impl AsRef<str>, T)>,
) -> Result<T, String> {
    let plain = |name: &str| name.trim().to_lowercase().replace(',', ".").replace('_', "-");
    let wanted = plain(name);
    // The time that a distance takes grows with the length.
    let start: String = wanted.chars().take(64).collect();
    let (nearest, item) = known
        .into_iter()
        .min_by_key(|(known, _)| strsim::damerau_levenshtein(&plain(known.as_ref()), &start))
        .expect("some names are known");
    if plain(nearest.as_ref()) == wanted { Ok(item) } else { Err(nearest.as_ref().to_owned()) }
}

/// What a name says.
#[derive(Clone, Copy)]
pub(super) struct Named {
    pub format: Format,
    /// The codecs of the first and last layers, if they have their own.
    pub boundary: Option<[Codec; 2]>,
}

/// Presets come first, so that they win a tie.
static BASES: LazyLock<Vec<(String, Named)>> = LazyLock::new(|| {
    let presets = Preset::all().iter().map(|preset| {
        (preset.name.clone(), Named { format: preset.format, boundary: preset.boundary })
    });
    let by_width = Codec::by_width()
        .flat_map(|keys| Codec::by_width().map(move |values| Format::of(keys, values)))
        .map(|format| {
            let name = format!("k{}v{}", format.keys.bits(), format.values.bits());
            (name, Named { format, boundary: None })
        });
    presets.chain(by_width).collect()
});

fn base(name: &str) -> Result<Named, FormatError> {
    if let Some((keys, values)) = name.split_once('/') {
        let format = Format::of(keys.to_owned().try_into()?, values.to_owned().try_into()?);
        return Ok(Named { format, boundary: None });
    }
    look_up(name, BASES.iter().map(|(name, named)| (name, *named)))
        .map_err(|nearest| FormatError::UnknownName { name: name.to_owned(), nearest })
}

#[derive(Clone, Copy)]
enum Setting {
    Rotation,
    Seed,
    Page,
    Sinks,
    Window,
    Offsets,
    Aged,
    Age,
    Boundary,
}

const SETTINGS: [(&str, Setting); 9] = [
    ("rotation", Setting::Rotation),
    ("seed", Setting::Seed),
    ("page", Setting::Page),
    ("sinks", Setting::Sinks),
    ("window", Setting::Window),
    ("offsets", Setting::Offsets),
    ("aged", Setting::Aged),
    ("age", Setting::Age),
    ("boundary", Setting::Boundary),
];

/// Makes the format of a name's settings.
pub(super) type Build = fn(FormatBuilder) -> Result<Format, FormatError>;

impl Named {
    pub fn parse(text: &str, build: Build) -> Result<Self, FormatError> {
        let mut parts = text.split('+');
        let Self { format, mut boundary } = base(parts.next().unwrap_or_default())?;
        let mut builder = FormatBuilder::from(format);
        for part in parts {
            let (name, value) = part.split_once('=').unwrap_or((part, ""));
            let (name, value) = (name.trim(), value.trim());
            let refuse = |expected| FormatError::Setting {
                setting: name.to_owned(),
                expected,
                given: value.to_owned(),
            };
            let count = || value.parse::<usize>().map_err(|_| refuse("a number of tokens"));
            let setting = look_up(name, SETTINGS).map_err(|nearest| {
                FormatError::UnknownSetting { name: name.to_owned(), nearest }
            })?;
            builder = match setting {
                Setting::Rotation => builder.rotation(
                    look_up(value, ROTATIONS)
                        .map_err(|_| refuse("signed-hadamard, hadamard or dense"))?,
                ),
                Setting::Seed => builder.seed(value.parse().map_err(|_| refuse("a whole number"))?),
                Setting::Page => builder.page_tokens(count()?),
                Setting::Sinks => builder.sink_tokens(count()?),
                Setting::Window => builder.window_tokens(count()?),
                Setting::Offsets => {
                    builder.key_offsets(look_up(value, SWITCH).map_err(|_| refuse("on or off"))?)
                }
                Setting::Aged if value.eq_ignore_ascii_case("none") => builder.aged(None),
                Setting::Aged => builder
                    .aged(Some(base(value).map_err(|_| refuse("none or a format's name"))?.format)),
                Setting::Age => builder.age_tokens(count()?),
                Setting::Boundary => {
                    boundary = match &*value.to_lowercase() {
                        "none" => None,
                        "exact" | "16" => Some([Codec::Float16; 2]),
                        "8" => Some([Codec::Int8; 2]),
                        other => base(other)
                            .map(|named| Some([named.format.keys, named.format.values]))
                            .map_err(|_| refuse("exact, 8, none or a format's name"))?,
                    };
                    builder
                }
            };
        }
        Ok(Self { format: build(builder)?, boundary })
    }
}

impl fmt::Display for Named {
    /// The shortest way to say it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Format { keys, values, .. } = self.format;
        let plain =
            (format!("{keys}/{values}"), Self { format: Format::of(keys, values), boundary: None });
        let (name, settings) = (BASES.iter().chain([&plain]))
            .filter(|(_, base)| base.format.has_codecs_of(&self.format))
            .map(|(name, base)| (name, self.differences(base)))
            .min_by_key(|(name, settings)| (name.contains('/'), settings.len()))
            .expect("the plain name is there");
        f.pad(&(name.clone() + &settings.concat()))
    }
}

impl Named {
    fn value_of(&self, setting: Setting) -> String {
        let format = self.format;
        match setting {
            Setting::Rotation => ROTATIONS[format.rotation as usize].0.into(),
            Setting::Seed => format.seed.to_string(),
            Setting::Page => format.page_tokens.to_string(),
            Setting::Sinks => format.sink_tokens.to_string(),
            Setting::Window => format.window_tokens.to_string(),
            Setting::Offsets => if format.key_offsets { "on" } else { "off" }.into(),
            Setting::Aged => format
                .ageing()
                .map_or("none".into(), |(old, _)| old.with_usual_settings().to_string()),
            Setting::Age => format.ageing().map_or(DEFAULT_AGE, |(_, age)| age).to_string(),
            Setting::Boundary => match self.boundary {
                None => "none".into(),
                Some([Codec::Float16, Codec::Float16]) => "exact".into(),
                Some([Codec::Int8, Codec::Int8]) => "8".into(),
                Some([keys, values]) => Format::of(keys, values).with_usual_settings().to_string(),
            },
        }
    }

    fn differences(&self, base: &Self) -> Vec<String> {
        let differs = |&(name, setting): &(&str, Setting)| {
            let value = self.value_of(setting);
            (value != base.value_of(setting)).then(|| format!("+{name}={value}"))
        };
        SETTINGS.iter().filter_map(differs).collect()
    }
}

impl Format {
    /// Its codecs, with the settings of the first named format that has them.
    pub fn with_usual_settings(&self) -> Self {
        let mut named = BASES.iter().map(|(_, base)| base.format);
        named.find(|format| format.has_codecs_of(self)).unwrap_or(Self::of(self.keys, self.values))
    }

    /// Parses a name from a stored file. That must open even if it has a setting with no effect.
    #[doc(hidden)]
    pub fn from_stored_name(name: &str) -> Result<Self, FormatError> {
        Self::of_name(name, FormatBuilder::build_without_idle_settings)
    }

    fn of_name(name: &str, build: Build) -> Result<Self, FormatError> {
        match Named::parse(name, build)? {
            Named { format, boundary: None } => Ok(format),
            _ => Err(FormatError::PerLayer { name: name.to_owned() }),
        }
    }

    fn has_codecs_of(&self, other: &Self) -> bool {
        (self.keys, self.values) == (other.keys, other.values)
    }
}

impl FromStr for Format {
    type Err = FormatError;

    /// Takes a preset, `k<bits>v<bits>` or `<codec>/<codec>`, and then any settings, as in
    /// `turbo3+sinks=4+window=128`. Case does not matter.
    fn from_str(name: &str) -> Result<Self, FormatError> {
        Self::of_name(name, FormatBuilder::build)
    }
}

impl fmt::Display for Format {
    /// A name that parses to it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Named { format: *self, boundary: None }.fmt(f)
    }
}
