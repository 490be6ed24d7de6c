//! A small model whose tensors follow from its token ids, so that any sequence can be run cold.

use crate::support::*;
use burn::tensor::{Device, Tensor, TensorData};
use burn_turboquant::{
    Error, KvPool, KvPoolConfig, QuantizedKv, QuantizedKvConfig, SequenceId, Step,
};
use turboquant_verify::HostTensor;

/// A token that makes NaN of everything.
pub const POISON: u32 = u32::MAX;

pub fn ids(first: u32, count: usize) -> Vec<u32> {
    (first..).take(count).collect()
}

/// Queries, keys and values, `[tokens, heads, dim]`.
pub fn inputs(tokens: &[u32], layer: usize, device: &Device) -> [Tensor<3>; 3] {
    [(0, HEADS), (1, KV_HEADS), (2, KV_HEADS)].map(|(part, heads)| {
        let of_token = |&token: &u32| {
            let normal = HostTensor::normal(
                [1, 1, heads, DIM],
                64 * u64::from(token) + 4 * layer as u64 + part,
            );
            // Uneven channels, so that a lost balance shows.
            let gain = |channel: usize| {
                if channel % 32 == 5 { [0.05, 20.0, 1.0][part as usize] } else { 1.0 }
            };
            let shaped = |[.., channel]: [usize; 4], value| {
                if token == POISON { f32::NAN } else { value * gain(channel) }
            };
            normal.map(shaped).data().to_vec()
        };
        Tensor::from_data(
            TensorData::new(tokens.iter().flat_map(of_token).collect(), [tokens.len(), heads, DIM]),
            device,
        )
    })
}

pub fn batched(tensor: Tensor<3>) -> Tensor<4> {
    tensor.swap_dims(0, 1).unsqueeze()
}

pub type Inputs = [[Tensor<3>; 3]; 2];

/// That of a model of two layers.
pub fn pass(step: &mut Step, [first, second]: Inputs) -> Result<[Tensor<3>; 2], Error> {
    let mut layer =
        |layer, [queries, keys, values]: [Tensor<3>; 3]| step.forward(layer, queries, keys, values);
    Ok([layer(0, first)?, layer(1, second)?])
}

pub struct Served {
    pub pool: KvPool,
    pub layers: Vec<QuantizedKvConfig>,
}

impl Served {
    pub fn new(
        layers: Vec<QuantizedKvConfig>,
        tokens: usize,
        sequences: usize,
        device: &Device,
    ) -> Self {
        let config = KvPoolConfig::of_tokens(layers.clone(), tokens).with_max_sequences(sequences);
        Self { pool: config.init(device).unwrap(), layers }
    }

    /// Two `k4v4` layers.
    pub fn usual(pages: usize, device: &Device) -> Self {
        Self::new(vec![config(); 2], 128 * pages, 6, device)
    }

    /// Each layer's output.
    pub fn step(&mut self, parts: &[(SequenceId, &[u32])]) -> Result<Vec<Tensor<3>>, Error> {
        let (device, all) = (
            self.pool.device().clone(),
            parts.iter().flat_map(|part| part.1).copied().collect::<Vec<_>>(),
        );
        let mut step = self.pool.step(
            &parts.iter().map(|&(sequence, own)| (sequence, own.len())).collect::<Vec<_>>(),
        )?;
        let layer = |layer| {
            let [queries, keys, values] = inputs(&all, layer, &device);
            step.forward(layer, queries, keys, values)
        };
        (0..self.layers.len()).map(layer).collect()
    }

    pub fn open(&mut self, tokens: &[u32]) -> SequenceId {
        let sequence = self.pool.open().unwrap();
        self.step(&[(sequence, tokens)]).unwrap();
        sequence
    }

    /// A cache of its own with `tokens`, and the output of the `last` of them.
    pub fn cold(&self, layer: usize, tokens: &[u32], last: usize) -> (QuantizedKv, Tensor<4>) {
        let mut kv = self.layers[layer].init(self.pool.device()).unwrap();
        let ([queries, keys, values], earlier) =
            (inputs(tokens, layer, kv.device()).map(batched), tokens.len() - last);
        let all = Tokens { queries, keys, values };
        if earlier > 0 {
            let _ = all.slice(0..earlier).forward(&mut kv);
        }
        let output = all.slice(earlier..tokens.len()).forward(&mut kv);
        (kv, output)
    }

    pub fn contents(&self, sequence: SequenceId, layer: usize) -> [HostTensor; 2] {
        <[Tensor<4>; 2]>::from(self.pool.dequantize(sequence, layer).unwrap()).map(host)
    }

    #[track_caller]
    pub fn assert_holds(&self, sequence: SequenceId, tokens: &[u32]) {
        assert_eq!(
            (self.pool.len(sequence), self.pool.is_exact(sequence)),
            (Ok(tokens.len()), Ok(true))
        );
        for layer in 0..self.layers.len() {
            assert!(
                self.contents(sequence, layer) == contents(&self.cold(layer, tokens, 1).0),
                "layer {layer}"
            );
        }
    }

    /// Runs the rest of each one's `tokens` in one step, which must give what each gives alone.
    #[track_caller]
    pub fn assert_goes_on(&mut self, sequences: &[(SequenceId, &[u32])]) {
        let parts: Vec<_> = sequences
            .iter()
            .map(|&(sequence, all)| (sequence, &all[self.pool.len(sequence).unwrap()..]))
            .collect();
        for (layer, output) in self.step(&parts).unwrap().into_iter().enumerate() {
            let mut first = 0;
            for ((_, all), (_, new)) in sequences.iter().zip(&parts) {
                let (cold, expected) = self.cold(layer, all, new.len());
                assert_close(
                    batched(output.clone().narrow(0, first, new.len())),
                    expected,
                    tolerance(&cold),
                );
                first += new.len();
            }
        }
        sequences.iter().for_each(|&(sequence, all)| self.assert_holds(sequence, all));
    }
}
