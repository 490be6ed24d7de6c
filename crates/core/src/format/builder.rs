//! The one way to a format with other settings, from code or from a file.

use super::{Ageing, Codec, DEFAULT_AGE, Format, FormatError, RotationKind};
use crate::Side;
use serde::Deserialize;

/// With 16 more for the offset, these still fit in the smallest page.
const MAX_SINK_TOKENS: usize = 16;
/// The merge kernel keeps a logit per exact token in shared memory.
const MAX_WINDOW_TOKENS: usize = 256;

/// Changes the settings of a [`Format`]. Start with [`Format::to_builder`].
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct FormatBuilder {
    keys: Codec,
    values: Codec,
    rotation: RotationKind,
    seed: u64,
    page_tokens: usize,
    sink_tokens: usize,
    window_tokens: usize,
    key_offsets: bool,
    ageing: Option<Ageing>,
    #[serde(skip)]
    asked: Asked,
}

/// The settings that were asked for, and not taken over from another format. Each must have an effect.
#[derive(Clone, Copy, Debug, Default)]
struct Asked {
    rotation: bool,
    seed: bool,
    key_offsets: bool,
    age: Option<usize>,
}

impl FormatBuilder {
    /// Another codec of keys.
    pub fn keys(self, keys: Codec) -> Self {
        Self { keys, ..self }
    }

    /// Another codec of values.
    pub fn values(self, values: Codec) -> Self {
        Self { values, ..self }
    }

    /// The kind of rotation. The default is a signed Hadamard transform. If neither codec is rotated,
    /// llama.cpp's blocks become so.
    pub fn rotation(self, rotation: RotationKind) -> Self {
        Self { rotation, asked: Asked { rotation: true, ..self.asked }, ..self }
    }

    /// The seed of the rotation, and of any other random matrix. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, asked: Asked { seed: true, ..self.asked }, ..self }
    }

    /// Tokens in a page: a power of two from 32 to 1,024. The default is 128.
    pub fn page_tokens(self, page_tokens: usize) -> Self {
        Self { page_tokens, ..self }
    }

    /// How many first tokens stay exact, up to 16. The default is 4.
    pub fn sink_tokens(self, sink_tokens: usize) -> Self {
        Self { sink_tokens, ..self }
    }

    /// How many of the latest tokens are read exactly, up to 256. The default is 16.
    pub fn window_tokens(self, window_tokens: usize) -> Self {
        Self { window_tokens, ..self }
    }

    /// Whether keys are coded relative to an offset per page. Our own codecs then balance and correct
    /// them too. The default is yes.
    pub fn key_offsets(self, key_offsets: bool) -> Self {
        Self { key_offsets, asked: Asked { key_offsets, ..self.asked }, ..self }
    }

    /// Old pages get the codecs of this narrower format, or with `None` stay as they are. That is the default.
    pub fn aged(self, format: Option<Format>) -> Self {
        let tokens = self.ageing.map_or(DEFAULT_AGE, |ageing| ageing.tokens);
        let ageing = format.map(|Format { keys, values, .. }| Ageing { keys, values, tokens });
        Self { ageing, ..self }
    }

    /// How many tokens follow a page before it is old: at least 64, and the exact window. The default is 256.
    pub fn age_tokens(self, tokens: usize) -> Self {
        Self { asked: Asked { age: Some(tokens), ..self.asked }, ..self }
    }

    /// The format.
    ///
    /// # Errors
    /// If a codec is one of the other side only, a setting is out of range or has no effect on these
    /// codecs, or the window is too short for what the keys' codec takes from it.
    pub fn build(self) -> Result<Format, FormatError> {
        let (format, asked) = (self.build_without_idle_settings()?, self.asked);
        let idle = [
            ("rotation", asked.rotation && !format.is_rotated()),
            ("seed", asked.seed && !format.is_seeded()),
            ("age", asked.age.is_some() && format.ageing.is_none()),
            ("offsets", asked.key_offsets && !format.has_key_offsets()),
        ];
        match idle.into_iter().find(|&(_, is_idle)| is_idle) {
            Some((setting, _)) => {
                Err(FormatError::IdleSetting { setting, format: format.to_string() })
            }
            None => Ok(format),
        }
    }

    /// A setting that has no effect gets its default, so formats that store the same bytes are equal.
    pub(super) fn build_without_idle_settings(self) -> Result<Format, FormatError> {
        let Self {
            keys,
            values,
            rotation,
            seed,
            page_tokens,
            sink_tokens,
            window_tokens,
            key_offsets,
            ageing,
            asked,
        } = self;
        let mut format = Format {
            keys,
            values,
            rotation,
            seed,
            page_tokens,
            sink_tokens,
            window_tokens,
            key_offsets,
            ageing: ageing.map(|own| Ageing { tokens: asked.age.unwrap_or(own.tokens), ..own }),
        };
        if asked.rotation && !format.is_rotated() {
            (format.keys, format.values) = (keys.rotated(), values.rotated());
        }
        if !format.is_rotated() {
            format.rotation = RotationKind::default();
        }
        if !format.is_seeded() {
            format.seed = 0;
        }
        let mut sides = [keys, values].into_iter().zip(Side::BOTH);
        if let Some((codec, side)) = sides.find(|&(codec, side)| !codec.suits(side)) {
            Err(FormatError::WrongSide { codec, side })
        } else if !page_tokens.is_power_of_two() || !(32..=1024).contains(&page_tokens) {
            Err(FormatError::PageTokens { given: page_tokens })
        } else if sink_tokens > MAX_SINK_TOKENS {
            Err(FormatError::SinkTokens { given: sink_tokens, max: MAX_SINK_TOKENS })
        } else if window_tokens > MAX_WINDOW_TOKENS {
            Err(FormatError::WindowTokens { given: window_tokens, max: MAX_WINDOW_TOKENS })
        } else if format.has_key_offsets() && window_tokens < Format::OFFSET_TOKENS {
            let min = Format::OFFSET_TOKENS;
            Err(FormatError::WindowTooShortForOffsets { given: window_tokens, min })
        } else if matches!(keys, Codec::Kivi(_)) && window_tokens < page_tokens {
            Err(FormatError::WindowTooShortForKivi { given: window_tokens, min: page_tokens })
        } else {
            check_ageing(format).map(|()| format)
        }
    }
}

fn check_ageing(format: Format) -> Result<(), FormatError> {
    let Some((old, given)) = format.ageing() else { return Ok(()) };
    old.to_builder().build_without_idle_settings()?;
    let (bits, ages) = (|own: Format| own.keys.bits() + own.values.bits(), format.ages());
    if bits(old) >= bits(format) {
        let [recent, old] = [format, old].map(|own| own.with_usual_settings().to_string());
        Err(FormatError::AgedWider { recent, old })
    } else if !ages.contains(&given) {
        Err(FormatError::Age { given, min: *ages.start(), max: *ages.end() })
    } else {
        Ok(())
    }
}

impl Default for FormatBuilder {
    fn default() -> Self {
        Format::default().into()
    }
}

impl From<Format> for FormatBuilder {
    fn from(format: Format) -> Self {
        let Format {
            keys,
            values,
            rotation,
            seed,
            page_tokens,
            sink_tokens,
            window_tokens,
            key_offsets,
            ageing,
        } = format;
        Self {
            keys,
            values,
            rotation,
            seed,
            page_tokens,
            sink_tokens,
            window_tokens,
            key_offsets,
            ageing,
            asked: Asked::default(),
        }
    }
}

impl TryFrom<FormatBuilder> for Format {
    type Error = FormatError;

    fn try_from(builder: FormatBuilder) -> Result<Self, FormatError> {
        builder.build()
    }
}
