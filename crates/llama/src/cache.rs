//! The caches of all of a model's layers.

use crate::Error;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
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
    /// The left padding of each sequence, in f32.
    padding: Option<Tensor<1>>,
    /// By layer, then by call.
    recording: Option<Vec<Vec<AttentionInputs>>>,
}

impl ModelCache {
    pub(crate) fn new(layers: Vec<QuantizedKv>) -> Self {
        Self { layers, padding: None, recording: None }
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

    /// Makes the batch [left-padded](QuantizedKv::set_left_padding), with positions that start after each sequence's
    /// padding. Any token id will do there.
    ///
    /// # Errors
    /// If the cache has tokens, or is in pre-dequant mode.
    pub fn set_left_padding(&mut self, padding: &[usize]) -> Result<(), Error> {
        self.layers.iter_mut().try_for_each(|layer| layer.set_left_padding(padding))?;
        let data =
            TensorData::new(padding.iter().map(|&tokens| tokens as f32).collect(), [padding.len()]);
        self.padding = (!padding.is_empty())
            .then(|| Tensor::from_data(data, (self.layers[0].device(), DType::F32)));
        Ok(())
    }

    /// That of the next token: of each sequence, or one for all. In the padding it is negative.
    pub(crate) fn positions(&self) -> Tensor<1, Int> {
        let length = self.layers[0].len_on_device();
        self.padding.iter().fold(length, |length, padding| {
            (length.float().cast(DType::F32) - padding.clone()).int()
        })
    }

    /// A copy on `device`, for the same model there. It does not record.
    ///
    /// # Errors
    /// If `device` cannot hold it.
    pub fn to_device(&self, device: &Device) -> Result<Self, Error> {
        let layers =
            self.layers.iter().map(|layer| layer.to_device(device)).collect::<Result<_, _>>()?;
        let padding = self
            .padding
            .clone()
            .map(|padding| Tensor::from_data(padding.into_data(), (device, DType::F32)));
        Ok(Self { padding, ..Self::new(layers) })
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
