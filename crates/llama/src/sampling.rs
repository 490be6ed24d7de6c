//! Choosing the next token.

use crate::Error;
use turboquant_core::SplitMix64;

/// A way to choose each token from its logits.
#[derive(Clone, Debug)]
pub struct Sampling {
    temperature: f32,
    top_p: f32,
    random: SplitMix64,
}

impl Sampling {
    /// Always the likeliest.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, top_p: 1.0, random: SplitMix64::new(0) }
    }

    /// At random, from the likeliest tokens that together have `top_p` of the probability. A
    /// temperature of 0 is greedy.
    ///
    /// # Errors
    /// If `temperature` is negative or not finite, or `top_p` is not above 0 and at most 1.
    pub fn random(temperature: f32, top_p: f32, seed: u64) -> Result<Self, Error> {
        if !(temperature.is_finite() && temperature >= 0.0) {
            Err(Error::Sampling {
                setting: "a temperature",
                expected: "of 0 or more",
                given: temperature,
            })
        } else if !(top_p > 0.0 && top_p <= 1.0) {
            Err(Error::Sampling {
                setting: "a top-p",
                expected: "above 0 and at most 1",
                given: top_p,
            })
        } else {
            Ok(Self { temperature, top_p, random: SplitMix64::new(seed) })
        }
    }

    /// The next token.
    ///
    /// # Errors
    /// If there are no logits, or one is not finite.
    pub fn choose(&mut self, logits: &[f32]) -> Result<u32, Error> {
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(Error::NotFinite);
        }
        let likelier_first = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]);
        let best = (0..logits.len()).min_by(likelier_first).ok_or(Error::NoTokens)?;
        if self.temperature == 0.0 {
            return Ok(best as u32);
        }

        let mut tokens: Vec<usize> = (0..logits.len()).collect();
        tokens.sort_by(likelier_first);
        let weight = |&token: &usize| {
            (f64::from(logits[token] - logits[best]) / f64::from(self.temperature)).exp()
        };
        let accumulate = |sum: &mut f64, weight| {
            *sum += weight;
            Some(*sum)
        };
        let sums: Vec<f64> = tokens.iter().map(weight).scan(0.0, accumulate).collect();
        let first_reaching = |mass: f64| sums.partition_point(|&sum| sum < mass);
        let nucleus = sums[first_reaching(sums[sums.len() - 1] * f64::from(self.top_p))];
        Ok(tokens[first_reaching(nucleus * self.random.uniform())] as u32)
    }
}
