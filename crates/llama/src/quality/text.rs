//! Perplexity, divergence and agreement on windows of a text.

use super::{Estimate, Evaluator, Windows, download, likeliest, uncached};
use crate::Error;
use crate::model::PROMPT_CHUNK;
use burn::tensor::Tensor;
use burn_turboquant::ModelFormat;

/// Positions whose logits are held at a time.
const ROWS: usize = 128;
/// Tokens that count as one sample of a standard error, if there are enough for eight.
const RUN: usize = 32;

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

/// What a text shows of some formats.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Comparison {
    /// The exact model's quality, and then that of each format.
    pub qualities: Vec<Quality>,
    /// The KL to the same model with no cache, and plain attention in f32. That much is rounding, and so
    /// no format can be measured below it.
    pub floor: Estimate,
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
        progress: impl FnMut(),
    ) -> Result<Vec<Quality>, Error> {
        self.measure(windows, formats, false, progress)
    }

    /// [`on_text`](Self::on_text), with one more pass on each window for the floor.
    ///
    /// # Errors
    /// The same.
    pub fn compare(
        &self,
        windows: &Windows,
        formats: &[ModelFormat],
        progress: impl FnMut(),
    ) -> Result<Comparison, Error> {
        let mut qualities = self.measure(windows, formats, true, progress)?;
        let floor = qualities.pop().expect("the last is of the model with no cache").kl;
        Ok(Comparison { qualities, floor })
    }

    fn measure(
        &self,
        windows: &Windows,
        formats: &[ModelFormat],
        has_floor: bool,
        mut progress: impl FnMut(),
    ) -> Result<Vec<Quality>, Error> {
        let exact = ModelFormat::from(Self::exact_format());
        let mut samples = vec![Samples::default(); 1 + formats.len() + usize::from(has_floor)];
        for window in windows.iter() {
            let ([read, scored], mut hidden) = (split(&window), Vec::<Tensor<3>>::new());
            for format in [&exact].into_iter().chain(formats) {
                let known = hidden.first().filter(|_| *format == exact).cloned();
                hidden.push(known.map_or_else(|| self.read(read, scored.len(), format), Ok)?);
                progress();
            }
            if has_floor {
                let all = uncached::hidden_states(self.model, read)?;
                hidden.push(all.narrow(1, read.len() - scored.len(), scored.len()));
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

    /// The hidden states of the `last` of `tokens`, on a new cache.
    fn read(&self, tokens: &[u32], last: usize, format: &ModelFormat) -> Result<Tensor<3>, Error> {
        let (model, mut cache) = (self.model, self.cache(format)?);
        let (prompt, rest) = tokens.split_at(tokens.len() - last);
        if !self.has_exact_prompt || prompt.is_empty() {
            return model.read(tokens, last, &mut cache);
        }
        model.config().check_context(tokens.len())?;
        let mut exact = self.cache(&Self::exact_format().into())?;
        for chunk in prompt.chunks(PROMPT_CHUNK) {
            let position = exact.layers()[0].len_on_device();
            model
                .forward_with(model.tokens(&[chunk])?, position, |layer, inputs| {
                    let _ = cache.attend(layer, inputs.clone())?;
                    exact.attend(layer, inputs)
                })
                .map(drop)?;
        }
        model.read(rest, last, &mut cache)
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
