//! The frequencies of the rotary position encoding, under each kind of scaling.

use crate::Error;
use serde::Deserialize;
use std::f64::consts::TAU;
use std::path::Path;

#[derive(Default, Deserialize)]
pub(super) struct RopeParameters {
    rope_type: Option<String>,
    /// The older name of `rope_type`.
    r#type: Option<String>,
    rope_theta: Option<f64>,
    pub partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<usize>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    attention_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    truncate: Option<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Frequencies {
    /// Radians per position, for each pair of channels.
    pub radians: Vec<f32>,
    /// A factor on the encoded queries and keys.
    pub gain: f32,
    /// The positions that they are good for.
    pub context: usize,
}

impl RopeParameters {
    pub fn frequencies(
        &self,
        theta: Option<f64>,
        rotary_dim: usize,
        trained: usize,
        path: &Path,
    ) -> Result<Frequencies, Error> {
        let theta = self.rope_theta.or(theta).unwrap_or(10_000.0);
        let kind = self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default");
        let need = |name: &str, value: Option<f64>| {
            value.ok_or_else(|| Error::file(path, format!("`{kind}` RoPE scaling needs `{name}`")))
        };
        let original = self.original_max_position_embeddings.unwrap_or(trained) as f64;
        let unscaled = |pair: usize| theta.powf(-2.0 * pair as f64 / rotary_dim as f64);

        // Each kind slows some of the frequencies by `factor`, and keeps a share of the others.
        let scaled = |factor: f64, gain: f64, kept: &dyn Fn(usize) -> f64| {
            let radians = |pair| {
                let kept = kept(pair).clamp(0.0, 1.0);
                (unscaled(pair) * (kept + (1.0 - kept) / factor)) as f32
            };
            let context = trained.max((original * factor) as usize);
            Frequencies {
                radians: (0..rotary_dim / 2).map(radians).collect(),
                gain: gain as f32,
                context,
            }
        };
        let frequencies = match kind {
            // Dynamic scaling starts only past the trained context.
            "default" | "dynamic" => scaled(1.0, 1.0, &|_| 1.0),
            "linear" => scaled(need("factor", self.factor)?, 1.0, &|_| 0.0),
            "llama3" => {
                let low = need("low_freq_factor", self.low_freq_factor)?;
                let high = need("high_freq_factor", self.high_freq_factor)?;
                let kept = |pair| (original * unscaled(pair) / TAU - low) / (high - low);
                Frequencies { context: trained, ..scaled(need("factor", self.factor)?, 1.0, &kept) }
            }
            "yarn" => {
                let factor = self.factor.unwrap_or(trained as f64 / original);
                let pair_with_turns = |turns: f64| {
                    rotary_dim as f64 * (original / (turns * TAU)).ln() / (2.0 * theta.ln())
                };
                let mut first = pair_with_turns(self.beta_fast.unwrap_or(32.0));
                let mut last = pair_with_turns(self.beta_slow.unwrap_or(1.0));
                if self.truncate != Some(false) {
                    (first, last) = (first.floor(), last.ceil());
                }
                let (first, last) = (first.max(0.0), last.min(rotary_dim as f64 - 1.0));
                scaled(factor, self.yarn_gain(factor), &|pair| {
                    1.0 - (pair as f64 - first) / (last - first).max(1e-3)
                })
            }
            other => {
                return Err(Error::Unsupported { what: format!("RoPE scaling of type `{other}`") });
            }
        };
        if frequencies
            .radians
            .iter()
            .chain([&frequencies.gain])
            .all(|value| value.is_finite() && *value > 0.0)
        {
            Ok(frequencies)
        } else {
            Err(Error::file(
                path,
                "its RoPE settings give frequencies that are not positive and finite",
            ))
        }
    }

    fn yarn_gain(&self, factor: f64) -> f64 {
        let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        self.attention_factor.unwrap_or(match (self.mscale, self.mscale_all_dim) {
            (Some(numerator), Some(denominator)) if numerator * denominator != 0.0 => {
                gain(numerator) / gain(denominator)
            }
            _ => gain(1.0),
        })
    }
}
