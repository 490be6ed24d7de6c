//! The caches of all of a model's layers.

use crate::Error;
use burn::tensor::{Device, Tensor};
use burn_turboquant::{Memory, QuantizedKv};

/// What a layer gives its cache, each `[batch, heads, tokens, head_dim]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttentionInputs {
    /// Queries, with their position encoding.
    pub queries: Tensor<4>,
    /// Keys, with theirs.
    pub keys: Tensor<4>,
    /// Values.
    pub values: Tensor<4>,
}

/// The state of a batch of sequences. [`Llama::new_cache`](crate::Llama::new_cache) makes one.
#[derive(Debug)]
pub struct ModelCache {
    layers: Vec<QuantizedKv>,

    /// By layer, then by call.
    recording: Option<Vec<Vec<AttentionInputs>>>,
}

impl ModelCache {
    pub(crate) fn new(layers: Vec<QuantizedKv>) -> Self {
        Self { layers, recording: None }
    }

    /// Tokens in each sequence.
    pub fn len(&self) -> usize {
        self.layers.first().map_or(0, QuantizedKv::len)
    }

    /// Whether it has no tokens.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Each layer's cache.
    pub fn layers(&self) -> &[QuantizedKv] {
        &self.layers
    }

    /// The size of all layers together.
    pub fn memory(&self) -> Memory {
        self.layers.iter().map(QuantizedKv::memory).sum()
    }

    /// Makes room for `tokens` per sequence in all.
    ///
    /// # Errors
    /// If the device cannot hold that many.
    pub fn reserve(&mut self, tokens: usize) -> Result<(), Error> {
        Ok(self.layers.iter_mut().try_for_each(|layer| layer.reserve(tokens))?)
    }

    /// A copy on `device`, for the same model there. It does not record.
    ///
    /// # Errors
    /// If `device` cannot hold it.
    pub fn to_device(&self, device: &Device) -> Result<Self, Error> {
        let layers =
            self.layers.iter().map(|layer| layer.to_device(device)).collect::<Result<_, _>>()?;
        Ok(Self::new(layers))
    }

    /// From now on, also keeps an exact copy of what each layer gives its cache.
    pub fn record(&mut self) {
        self.recording.get_or_insert_with(|| vec![Vec::new(); self.layers.len()]);
    }

    /// For each layer, all tokens since [`record`](Self::record); empty if there are none.
    pub fn recorded(&self) -> Vec<AttentionInputs> {
        let join = |calls: &Vec<AttentionInputs>| {
            let cat = |part: fn(&AttentionInputs) -> &Tensor<4>| {
                Tensor::cat(calls.iter().map(part).cloned().collect(), 2)
            };
            AttentionInputs {
                queries: cat(|call| &call.queries),
                keys: cat(|call| &call.keys),
                values: cat(|call| &call.values),
            }
        };
        self.recording.iter().flatten().filter(|calls| !calls.is_empty()).map(join).collect()
    }

    pub(crate) fn attend(
        &mut self,
        layer: usize,
        inputs: AttentionInputs,
    ) -> Result<Tensor<4>, Error> {
        let copy = self.recording.is_some().then(|| inputs.clone());
        let output = self.layers[layer].forward(inputs.queries, inputs.keys, inputs.values)?;
        if let Some(recording) = &mut self.recording {
            recording[layer].extend(copy);
        }
        Ok(output)
    }
}

impl AsMut<[QuantizedKv]> for ModelCache {
    fn as_mut(&mut self) -> &mut [QuantizedKv] {
        &mut self.layers
    }
}
