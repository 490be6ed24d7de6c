//! Perplexity, divergence and agreement on windows of a text.

use super::{Estimate, Evaluator, download, likeliest};
use crate::Error;
use burn::tensor::Tensor;
use burn_turboquant::ModelFormat;

/// Positions whose logits are held at a time.
const ROWS: usize = 128;
/// Tokens that count as one sample of a standard error, if there are enough for eight.
const RUN: usize = 32;

/// Stretches of a text, of one length, that do not overlap.
#[derive(Clone, Debug)]
pub struct Windows<'a>(pub(super) Vec<&'a [u32]>);

impl<'a> Windows<'a> {
    /// `count` windows of `context` tokens, spread evenly over the text.
    ///
    /// # Errors
    /// If the text does not hold them, or they would have nothing to score.
    pub fn spread(tokens: &'a [u32], context: usize, count: usize) -> Result<Self, Error> {
        Self::spread_with_others(tokens, context, count, 0).map(|[windows, _]| windows)
    }

    /// The same windows, and `others` more from the rest of the text.
    ///
    /// # Errors
    /// The same.
    pub fn spread_with_others(
        tokens: &'a [u32],
        context: usize,
        count: usize,
        others: usize,
    ) -> Result<[Self; 2], Error> {
        if context < 2 || count == 0 {
            return Err(Error::NoTokens);
        }
        let mut left: Vec<&[u32]> = tokens.chunks_exact(context).collect();
        let windows = count.saturating_add(others);
        if left.len() < windows {
            return Err(Error::TextTooShort { windows, context, given: tokens.len() });
        }
        Ok([count, others].map(|count| {
            let all = left.len();
            let places = (0..count).rev().map(|index| (2 * index + 1) * all / (2 * count));
            let mut taken: Vec<_> = places.map(|place| left.remove(place)).collect();
            taken.reverse();
            Self(taken)
        }))
    }

    /// Their tokens.
    pub fn tokens(&self) -> &[&'a [u32]] {
        &self.0
    }
}

/// A format's scores on the second half of each window.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Quality {
    /// Of the text.
    pub perplexity: Estimate,
    /// From the exact model's prediction to this one's, in nats.
    pub kl: Estimate,
    /// The share of positions where the two have the same likeliest token.
    pub top1: Estimate,
    /// Positions scored.
    pub tokens: usize,
}

/// A value for each position.
#[derive(Clone, Default)]
pub(super) struct Samples {
    log_probability: Vec<f64>,
    pub kl: Vec<f64>,
    agreement: Vec<f64>,
}

/// The tokens of a window that are run, and those that are scored.
pub(super) fn split(window: &[u32]) -> [&[u32]; 2] {
    [&window[..window.len() - 1], &window[window.len().div_ceil(2)..]]
}

impl Evaluator<'_> {
    /// The exact model's quality, and then that of each format. `progress` is called after each pass
    /// of the model: one for each of those, on each window.
    ///
    /// # Errors
    /// If a window is longer than the model's context, or a format is not for this model.
    pub fn on_text(
        &self,
        windows: &Windows,
        formats: &[ModelFormat],
        mut progress: impl FnMut(),
    ) -> Result<Vec<Quality>, Error> {
        let exact = ModelFormat::from(Self::exact_format());
        let mut samples = vec![Samples::default(); 1 + formats.len()];
        for window in &windows.0 {
            let ([read, scored], mut hidden) = (split(window), Vec::<Tensor<3>>::new());
            for format in [&exact].into_iter().chain(formats) {
                let known = hidden.first().filter(|_| *format == exact).cloned();
                let run = || self.model.read(read, scored.len(), &mut self.cache(format)?);
                hidden.push(known.map_or_else(run, Ok)?);
                progress();
            }
            self.score(&hidden, scored, &mut samples)?;
        }
        let quality = |Samples { log_probability, kl, agreement }| {
            let estimate =
                |samples: &[f64]| Estimate::of_runs(samples, (samples.len() / 8).clamp(1, RUN));
            Quality {
                perplexity: estimate(&log_probability).perplexity(),
                kl: estimate(&kl),
                top1: estimate(&agreement),
                tokens: kl.len(),
            }
        };
        Ok(samples.into_iter().map(quality).collect())
    }

    /// Compares each of `hidden` with the first, the exact model's.
    pub(super) fn score(
        &self,
        hidden: &[Tensor<3>],
        scored: &[u32],
        samples: &mut [Samples],
    ) -> Result<(), Error> {
        for (chunk, tokens) in scored.chunks(ROWS).enumerate() {
            let predict = |hidden: &Tensor<3>| {
                self.log_probabilities(hidden.clone().narrow(1, chunk * ROWS, tokens.len()))
            };
            let exact = predict(&hidden[0]);
            let (weights, best) = (exact.clone().exp(), likeliest(exact.clone())?);
            let predictions = [exact.clone()].into_iter().chain(hidden[1..].iter().map(predict));
            for (own, samples) in predictions.zip(&mut *samples) {
                let agreement = likeliest(own.clone())?
                    .into_iter()
                    .zip(&best)
                    .map(|(own, best)| f64::from(own == *best));
                samples.agreement.extend(agreement);
                samples.kl.extend(download(
                    (weights.clone() * (exact.clone() - own.clone())).sum_dim(1),
                )?);
                samples.log_probability.extend(self.picked(own, tokens)?);
            }
        }
        Ok(())
    }
}
