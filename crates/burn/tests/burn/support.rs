use burn::tensor::activation::softmax;
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_turboquant::{QuantizedKv, QuantizedKvConfig, Routine};
use std::ops::Range;
use turboquant_verify::{HostTensor, Tolerance, compare_vectors};

pub const HEADS: usize = 6;
pub const KV_HEADS: usize = 2;
pub const DIM: usize = 64;

pub fn config() -> QuantizedKvConfig {
    QuantizedKvConfig::new(KV_HEADS, DIM)
}

pub fn normal(dims: [usize; 4], seed: u64, device: &Device) -> Tensor<4> {
    Tensor::from_data(TensorData::new(HostTensor::normal(dims, seed).data().to_vec(), dims), device)
}

pub fn host(tensor: Tensor<4>) -> HostTensor {
    HostTensor::new(
        tensor.dims(),
        tensor.into_data().convert_dtype(DType::F32).try_to_vec().unwrap(),
    )
}

/// The keys and values that a cache holds.
pub fn contents(kv: &QuantizedKv) -> [HostTensor; 2] {
    <[Tensor<4>; 2]>::from(kv.dequantize().unwrap()).map(host)
}

/// What the cache's attention over f32 tensors is held to.
pub fn tolerance(kv: &QuantizedKv) -> Tolerance {
    if matches!(kv.routine(), Routine::RegisterMma | Routine::LatentMma) {
        Tolerance::Half
    } else {
        Tolerance::Single
    }
}

#[track_caller]
pub fn assert_close(given: Tensor<4>, expected: Tensor<4>, tolerance: Tolerance) {
    assert_eq!(given.dims(), expected.dims());
    compare_vectors(host(given).data(), host(expected).data(), tolerance.bound()).unwrap();
}

/// The queries, keys and values of two sequences.
#[derive(Clone)]
pub struct Tokens {
    pub queries: Tensor<4>,
    pub keys: Tensor<4>,
    pub values: Tensor<4>,
}

impl Tokens {
    pub fn new(tokens: usize, device: &Device) -> Self {
        let tensor = |heads, seed| normal([2, heads, tokens, DIM], seed, device);
        Self { queries: tensor(HEADS, 1), keys: tensor(KV_HEADS, 2), values: tensor(KV_HEADS, 3) }
    }

    pub fn map(&self, change: impl Fn(Tensor<4>) -> Tensor<4>) -> Self {
        let Self { queries, keys, values } = self.clone();
        Self { queries: change(queries), keys: change(keys), values: change(values) }
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        self.map(|tensor| tensor.narrow(2, range.start, range.len()))
    }

    pub fn inputs(self) -> [Tensor<4>; 3] {
        [self.queries, self.keys, self.values]
    }

    pub fn forward(self, kv: &mut QuantizedKv) -> Tensor<4> {
        kv.forward(self.queries, self.keys, self.values).unwrap()
    }

    pub fn append(self, kv: &mut QuantizedKv) -> Result<(), burn_turboquant::Error> {
        kv.append(self.keys, self.values)
    }
}

/// Plain attention, in which a query's token `sees` some of the keys' tokens.
pub fn dense(tokens: &Tokens, sees: impl Fn(usize, usize) -> bool) -> Tensor<4> {
    let ([batch, heads, count, dim], device) = (tokens.queries.dims(), tokens.queries.device());
    let keys = tokens.keys.dims()[2];
    let for_each_head = |side: &Tensor<4>| {
        let [_, own, _, dim] = side.dims();
        side.clone()
            .unsqueeze_dim::<5>(2)
            .repeat_dim(2, heads / own)
            .reshape([batch, heads, keys, dim])
    };
    let bias = (0..count * keys).map(|at| if sees(at / keys, at % keys) { 0.0 } else { -1e9f32 });
    let bias = Tensor::from_data(TensorData::new(bias.collect(), [1, 1, count, keys]), &device);
    let logits = tokens.queries.clone().matmul(for_each_head(&tokens.keys).swap_dims(2, 3));
    softmax(logits / (dim as f32).sqrt() + bias, 3).matmul(for_each_head(&tokens.values))
}
