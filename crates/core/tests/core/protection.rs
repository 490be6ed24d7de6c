//! Seeded layers with the faults that real keys have. Each test holds the default format to what it loses on
//! a layer without the fault, or to a scale for each channel.

use crate::codec::empty;
use turboquant_core::{Format, Masking, Side, SplitMix64};
use turboquant_verify::{Cache, HostTensor, exact_attention, relative_error};

const SEEDS: std::ops::Range<u64> = 0..12;
/// The last queries, which are the ones that are scored.
const SCORED: usize = 48;

#[derive(Clone)]
struct Layer {
    queries: HostTensor,
    keys: HostTensor,
    values: HostTensor,
    /// The first channels, which RoPE turns.
    rotary_dim: usize,
}

impl Layer {
    /// Standard normal, and not yet turned. The seed also picks its width, and how much of it is rotary.
    fn new(seed: u64, tokens: usize) -> Self {
        let dim = [64, 128, 80, 96][seed as usize % 4];
        let normal = |heads, part| HostTensor::normal([1, heads, tokens, dim], 3 * seed + part);
        let rotary_dim = [dim, dim / 4, 0][seed as usize % 3];
        Self { queries: normal(2, 0), keys: normal(1, 1), values: normal(1, 2), rotary_dim }
    }

    fn dim(&self) -> usize {
        self.keys.dims()[3]
    }

    fn partner(&self, channel: usize) -> usize {
        if channel < self.rotary_dim {
            (channel + self.rotary_dim / 2) % self.rotary_dim
        } else {
            channel
        }
    }

    /// A value for each channel, which the two of a pair share: `usual`, but for two draws of `rare`.
    fn by_channel(&self, seed: u64, usual: f32, rare: fn(f64) -> f64) -> Vec<f32> {
        let (mut random, mut values) = (SplitMix64::new(seed), vec![usual; self.dim()]);
        for _ in 0..2 {
            let (channel, value) =
                (random.next_u64() as usize % self.dim(), rare(random.uniform()) as f32);
            (values[channel], values[self.partner(channel)]) = (value, value);
        }
        values
    }

    /// Gains from 1/100 to 100.
    fn gains(&self, seed: u64) -> Vec<f32> {
        self.by_channel(seed, 1.0, |uniform| 100f64.powf(2.0 * uniform - 1.0))
    }

    /// The very same function.
    fn rescaled(&self, gains: &[f32]) -> Self {
        let keys = self.keys.map(|[.., channel], value| value * gains[channel]);
        let queries = self.queries.map(|[.., channel], value| value / gains[channel]);
        Self { keys, queries, ..self.clone() }
    }

    fn turned(&self) -> Self {
        let half = self.rotary_dim / 2;
        let turn = |tensor: &HostTensor| {
            tensor.map(|[_, head, token, channel], value| {
                if channel >= self.rotary_dim {
                    return value;
                }
                let speed = 1e6f64.powf(-((channel % half) as f64) / half as f64);
                let (sin, cos) = (token as f64 * speed).sin_cos();
                let other = tensor.vector(0, head, token)[self.partner(channel)];
                value * cos as f32 + other * sin as f32 * if channel < half { -1.0 } else { 1.0 }
            })
        };
        Self { queries: turn(&self.queries), keys: turn(&self.keys), ..self.clone() }
    }

    fn cache(&self, format: &str, has_queries: bool) -> Box<dyn Cache> {
        let mut cache = empty(format.parse::<Format>().unwrap(), self.keys.dims());
        cache.append_with(has_queries.then_some(&self.queries), &self.keys, &self.values).unwrap();
        cache
    }

    /// Of the last queries' attention over these keys and values.
    fn error_of(&self, keys: &HostTensor, values: &HostTensor) -> f64 {
        let tokens = self.keys.dims()[2];
        let (queries, scale) =
            (self.queries.tokens(tokens - SCORED..tokens), (self.dim() as f32).powf(-0.5));
        let attend = |keys, values| exact_attention(&queries, keys, values, Masking::Full, scale);
        relative_error(attend(keys, values).data(), attend(&self.keys, &self.values).data())
    }

    fn error(&self, format: &str, has_queries: bool) -> f64 {
        let (mut cache, tokens) = (self.cache(format, has_queries), self.keys.dims()[2]);
        let [keys, values] = Side::BOTH.map(|side| cache.dequantize(side, tokens).unwrap());
        self.error_of(&keys, &values)
    }

    /// With 16 even levels for each channel of 128 keys.
    fn per_channel_int4_error(&self) -> f64 {
        self.error("kivi4/uniform4+page=128+window=128+sinks=4+offsets=off", false)
    }
}

#[track_caller]
fn assert_within(factor: f64, error: f64, reference: f64, seed: u64) {
    assert!(error < factor * reference, "seed {seed}: {error:.3} against {reference:.3}");
}

#[test]
fn channel_gains_cost_little_at_every_width() {
    for seed in SEEDS {
        let (layer, format) =
            (Layer::new(seed, 500), ["k4v4", "k2.5v2", "k8v8", "k3v3", "k4v4"][seed as usize % 5]);
        let error = layer.rescaled(&layer.gains(seed)).turned().error(format, true);
        assert_within(1.15, error, layer.turned().error(format, true), seed);
    }
}

#[test]
fn a_gain_on_every_channel_costs_little() {
    for seed in SEEDS {
        let layer = Layer::new(seed, 500);
        let draws = HostTensor::normal([1, 1, 1, layer.dim()], seed);
        let gain = |channel: usize| (1.5 * draws.data()[channel.min(layer.partner(channel))]).exp();
        let rescaled = layer.rescaled(&(0..layer.dim()).map(gain).collect::<Vec<_>>()).turned();
        // Gains of up to 2 either way are left as they are.
        assert_within(2.0, rescaled.error("k4v4", true), layer.turned().error("k4v4", true), seed);
    }
}

#[test]
fn with_no_queries_uneven_channels_stay_near_a_scale_for_each() {
    for seed in SEEDS {
        let layer = Layer::new(seed, 2048);
        let uneven = layer.rescaled(&layer.gains(seed)).turned();
        assert_within(1.5, uneven.error("k4v4", false), uneven.per_channel_int4_error(), seed);
    }
}

#[test]
fn a_key_bias_costs_little_however_fast_it_turns() {
    for pair in [0, 8, 16, 20, 24, 28, 36, 60] {
        let mut layer = Layer { rotary_dim: 128, ..Layer::new(1, 2048) };
        layer.keys =
            layer.keys.map(|[.., channel], value| value + 50.0 * f32::from(channel == pair));
        layer.queries =
            layer.queries.map(|[.., at], value| if at % 64 == pair { value / 25.0 } else { value });
        let layer = layer.turned();
        for (has_queries, factor) in [(true, 1.1), (false, 1.5)] {
            assert_within(
                factor,
                layer.error("k4v4", has_queries),
                layer.per_channel_int4_error(),
                pair as u64,
            );
        }
    }
}

/// As in Pythia: the queries' mean is huge, and the keys hardly vary along it.
#[test]
fn biases_in_queries_keys_and_values_cost_little() {
    for seed in SEEDS {
        let plain = Layer { rotary_dim: 16, ..Layer::new(seed, 500) };
        let dim = plain.dim();
        let still = |index: usize| {
            let draws = HostTensor::normal([1, 1, 1, dim], 100 + 3 * seed + index as u64);
            draws.map(|[.., channel], value| if channel < 16 { 0.0 } else { value }).data().to_vec()
        };
        let [for_queries, for_keys, for_values] = [0, 1, 2].map(still);
        let dot = |vector: &[f32]| vector.iter().zip(&for_queries).map(|(a, b)| a * b).sum::<f32>();
        let across = |[_, _, token, channel]: [usize; 4], value: f32| {
            value - dot(plain.keys.vector(0, 0, token)) / dot(&for_queries) * for_queries[channel]
        };
        let biased = Layer {
            queries: plain.queries.map(|[.., channel], value| value + 30.0 * for_queries[channel]),
            keys: plain
                .keys
                .map(across)
                .map(|[.., channel], value| value + 30.0 * for_keys[channel]),
            values: plain.values.map(|[.., channel], value| value + for_values[channel] / 4.0),
            ..plain.clone()
        };
        let (biased, usual) = (biased.turned(), plain.turned().error("k4v4", true));
        assert_within(1.0, biased.error("k4v4", true), usual, seed);
        assert_within(1.0 / 3.0, biased.error("k4v4", true), biased.error("k4v4", false), seed);
    }
}

/// A key norm's gain is on one channel, which RoPE turns into its partner long after the first tokens.
#[test]
fn the_balance_holds_30_000_positions_later() {
    let layer = Layer { rotary_dim: 64, ..Layer::new(0, 30_500) };
    let [lone, pair] = [23, 27].map(|channel| move |at: usize| at % 32 == channel);
    let key_gain = |at| if at == 23 || pair(at) { 30.0 } else { 1.0 };
    let query_gain = |at| if lone(at) || pair(at) { 1.0 / 30.0 } else { 1.0 };
    let uneven = Layer {
        keys: layer.keys.map(|[.., channel], value| value * key_gain(channel)),
        queries: layer.queries.map(|[.., channel], value| value * query_gain(channel)),
        ..layer.clone()
    };
    assert_within(1.15, uneven.turned().error("k4v4", true), layer.turned().error("k4v4", true), 0);
}

#[test]
fn first_tokens_that_are_alike_or_zero_do_not_spoil_the_balance() {
    for seed in SEEDS {
        let (layer, count) = (Layer::new(seed, 700), [20, 45, 200][seed as usize / 4]);
        let usual = layer.turned().error("k4v4", true);
        for factor in [0.0, 1.0] {
            let repeat = |tensor: &HostTensor| {
                tensor.map(|[_, head, token, channel], value| {
                    if token < count { factor * tensor.vector(0, head, 0)[channel] } else { value }
                })
            };
            let alike = Layer {
                queries: repeat(&layer.queries),
                keys: repeat(&layer.keys),
                ..layer.clone()
            };
            // Where RoPE makes alike tokens differ, the balance is taken from what is really one sample.
            let bounds =
                if factor == 0.0 || layer.rotary_dim == 0 { [1.15; 2] } else { [2.0, 1.3] };
            for (layer, bound) in
                [alike.rescaled(&layer.gains(seed)), alike].into_iter().zip(bounds)
            {
                assert_within(bound, layer.turned().error("k4v4", true), usual, seed);
            }
        }
    }
}

#[test]
fn one_long_or_non_finite_token_spoils_no_other() {
    for (seed, wild) in SEEDS.zip([1e4, -1e15, f32::NAN, f32::INFINITY].into_iter().cycle()) {
        let plain = Layer::new(seed, 300);
        let (layer, position) =
            (plain.rescaled(&plain.gains(seed)).turned(), [4, 11, 130][seed as usize / 4]);
        let with = |value: f32, tensor: &HostTensor| {
            tensor.map(|[_, _, token, _], own| if token == position { value * own } else { own })
        };
        let spoiled = Layer {
            queries: with(wild, &layer.queries),
            keys: with(wild, &layer.keys),
            ..layer.clone()
        };
        let error = |source: &Layer| {
            let keys = source.cache("k4v4", true).dequantize(Side::Keys, 300).unwrap();
            let own = |[_, _, token, channel]: [usize; 4], value| {
                if token == position { layer.keys.vector(0, 0, token)[channel] } else { value }
            };
            layer.error_of(&keys.map(own), &layer.values)
        };
        assert_within(1.25, error(&spoiled), error(&layer), seed);
    }
}
