//! Spending a budget of bits on the layers that need them.

use super::text::{Samples, split};
use super::{Evaluator, Windows};
use crate::{AttentionInputs, CacheShape, Error};
use burn::tensor::Tensor;
use burn_turboquant::{Codec, Format, ModelFormat, PairWidth, Side};

/// The widths to choose from, each with its Gaussian error from `docs/format.md`.
const LADDER: [(Codec, f64); 6] = [
    (Codec::Pairs(PairWidth::Two), 0.1109),
    (Codec::Pairs(PairWidth::TwoAndHalf), 0.0568),
    (Codec::Pairs(PairWidth::Three), 0.0293),
    (Codec::Pairs(PairWidth::ThreeAndHalf), 0.0150),
    (Codec::Pairs(PairWidth::Four), 0.00769),
    (Codec::Int8, 0.000044),
];

/// What coding each layer's keys, or its values, at 2 bits costs when all else is exact.
#[derive(Clone, Debug, PartialEq)]
pub struct Sensitivity {
    shape: CacheShape,
    like: Format,
    context: usize,
    kl: Vec<[f64; 2]>,
}

fn with_codecs(like: Format, [keys, values]: [Codec; 2]) -> Result<Format, Error> {
    Ok(like.to_builder().keys(keys).values(values).build()?)
}

impl Evaluator<'_> {
    /// Measures it with the pages and exact tokens of `like`. `progress` is called after each pass:
    /// two for each layer, on each window.
    ///
    /// # Errors
    /// If a window is longer than the model's context.
    pub fn sensitivity(
        &self,
        windows: &Windows,
        like: Format,
        mut progress: impl FnMut(),
    ) -> Result<Sensitivity, Error> {
        let (model, exact) = (self.model, Self::exact_format());
        let layers = model.blocks.len();
        let context = windows.tokens().first().ok_or(Error::NoTokens)?.len();
        model.config().check_context(context - 1)?;
        let mut samples = vec![Samples::default(); 1 + 2 * layers];
        for window in windows.iter() {
            let [read, scored] = split(&window);
            let mut input = model.embed(model.tokens(&[read])?);
            let angles = model.angles(Tensor::zeros([1], model.device()), [1, read.len()]);
            let run = |layer: usize, hidden, format: Format| {
                let format = ModelFormat::from(format);
                let config = model.cache_configs(&format)?.swap_remove(layer);
                let mut cache = config.with_mode(self.mode_of(&format)).init(model.device())?;
                model.run_block(
                    &model.blocks[layer],
                    hidden,
                    &angles,
                    1,
                    |AttentionInputs { queries, keys, values }| {
                        Ok(cache.forward(queries, keys, values)?)
                    },
                )
            };
            let finish = |hidden: Tensor<2>| {
                model
                    .norm
                    .forward(hidden.narrow(0, read.len() - scored.len(), scored.len()))
                    .unsqueeze::<3>()
            };
            // The layers before a probe are exact, so they are run once for all.
            let mut outputs = Vec::new();
            for layer in 0..layers {
                for side in Side::BOTH {
                    let mut codecs = [Codec::Float16; 2];
                    codecs[side as usize] = LADDER[0].0;
                    let probed = run(layer, input.clone(), with_codecs(like, codecs)?)?;
                    outputs.push(finish(
                        (layer + 1..layers)
                            .try_fold(probed, |hidden, later| run(later, hidden, exact))?,
                    ));
                    progress();
                }
                input = run(layer, input, exact)?;
            }
            outputs.insert(0, finish(input));
            self.score(&outputs, scored, &mut samples)?;
        }
        let mean = |samples: &Samples| samples.kl.iter().sum::<f64>() / samples.kl.len() as f64;
        let kl = samples[1..]
            .as_chunks()
            .0
            .iter()
            .map(|sides: &[_; 2]| sides.each_ref().map(mean))
            .collect();
        Ok(Sensitivity { shape: model.config().cache_shape(), like, context, kl })
    }
}

impl Sensitivity {
    /// For each layer, the KL from its keys and from its values.
    pub fn kl(&self) -> &[[f64; 2]] {
        &self.kl
    }

    /// Whether `bits` per value are enough for the narrowest codecs, at `context` tokens.
    ///
    /// # Errors
    /// If not.
    pub fn check_budget(
        shape: &CacheShape,
        like: Format,
        context: usize,
        bits: f64,
    ) -> Result<(), Error> {
        let least = shape.bits_per_value(&with_codecs(like, [LADDER[0].0; 2])?.into(), context)?;
        if bits >= least { Ok(()) } else { Err(Error::BitBudget { least, given: bits }) }
    }

    /// The formats that should have the least KL in at most `bits` per value, as
    /// [`CacheShape::bits_per_value`] counts them at the windows' length.
    ///
    /// It takes each KL to be in proportion to its codec's squared error, and the KLs to add up. It
    /// then widens, one step at a time, whichever gains the most for its bytes.
    ///
    /// # Errors
    /// If even 2 bits in every layer take more.
    pub fn fit(&self, bits: f64) -> Result<ModelFormat, Error> {
        Self::check_budget(&self.shape, self.like, self.context, bits)?;
        let format = |steps: [usize; 2]| {
            with_codecs(self.like, steps.map(|step| LADDER[step].0))
                .expect("the narrowest was built")
        };
        let cost = |steps| {
            let bits = self.shape.layers[0].bits_per_value(format(steps), self.context);
            bits.expect("the model has this shape") / self.kl.len() as f64
        };
        let mut steps = vec![[0; 2]; self.kl.len()];
        loop {
            let spare = bits - steps.iter().copied().map(cost).sum::<f64>();
            let widening = |(layer, side): (usize, usize)| {
                let (now, mut wider) = (steps[layer], steps[layer]);
                wider[side] += 1;
                let gain =
                    self.kl[layer][side] * (LADDER[now[side]].1 - LADDER.get(wider[side])?.1);
                let price = cost(wider) - cost(now);
                (price <= spare).then_some((gain / price, layer, wider))
            };
            let choices =
                (0..steps.len()).flat_map(|layer| [(layer, 0), (layer, 1)]).filter_map(widening);
            match choices.max_by(|a, b| a.0.total_cmp(&b.0)) {
                Some((_, layer, wider)) => steps[layer] = wider,
                None => return Ok(ModelFormat::per_layer(steps.into_iter().map(format).collect())),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_go_where_they_gain_the_most_and_stay_in_the_budget() {
        let layer = crate::LayerShape {
            heads: 2,
            kv_heads: 2,
            head_dim: 64,
            latent_dim: None,
            window: None,
        };
        let shape = CacheShape { layers: vec![layer; 3] };
        let kl = vec![[1e-3, 1e-3], [1e-1, 1e-3], [1e-3, 4e-3]];
        let sensitivity =
            Sensitivity { shape: shape.clone(), like: Format::default(), context: 4096, kl };
        let fitted = sensitivity.fit(3.25).unwrap();
        let names: Vec<String> = fitted.layers(3).unwrap().iter().map(Format::to_string).collect();
        assert_eq!(names, ["k2v2", "k4v2", "k2v3"]);
        assert!((3.15..=3.25).contains(&shape.bits_per_value(&fitted, 4096).unwrap()));
        assert!(matches!(sensitivity.fit(2.0), Err(Error::BitBudget { .. })));
        assert!(matches!(sensitivity.fit(f64::NAN), Err(Error::BitBudget { .. })));
    }
}
