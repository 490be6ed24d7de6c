//! An attention layer of a burn model, with `QuantizedKv` as its cache. The five marked lines are
//! all that differs from one with a dense cache.

use burn::nn::{Linear, LinearConfig};
use burn::tensor::{Device, Distribution, Tensor};
use burn_turboquant::{Error, QuantizedKv, QuantizedKvConfig}; // 1

const HEADS: usize = 8;
const KV_HEADS: usize = 2;
const HEAD_DIM: usize = 64;

struct Attention {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    cache: QuantizedKv, // 2
}

impl Attention {
    fn new(width: usize, device: &Device) -> Result<Self, Error> {
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        let cache = QuantizedKvConfig::new(KV_HEADS, HEAD_DIM).init(device)?; // 3
        Ok(Self {
            query: linear(width, HEADS * HEAD_DIM),
            key: linear(width, KV_HEADS * HEAD_DIM),
            value: linear(width, KV_HEADS * HEAD_DIM),
            output: linear(HEADS * HEAD_DIM, width),
            cache, // 4
        })
    }

    fn forward(&mut self, x: Tensor<3>) -> Result<Tensor<3>, Error> {
        let [batch, tokens, _] = x.dims();
        let project = |linear: &Linear, heads| {
            linear.forward(x.clone()).reshape([batch, tokens, heads, HEAD_DIM]).swap_dims(1, 2)
        };
        let q = project(&self.query, HEADS);
        let k = project(&self.key, KV_HEADS);
        let v = project(&self.value, KV_HEADS);
        let out = self.cache.forward(q, k, v)?; // 5: append, then causal attention
        Ok(self.output.forward(out.swap_dims(1, 2).reshape([batch, tokens, HEADS * HEAD_DIM])))
    }
}

fn main() -> Result<(), Error> {
    let (width, device) = (256, Device::flex());
    let mut layer = Attention::new(width, &device)?;
    for tokens in [2000, 1, 1, 1] {
        layer.forward(Tensor::random([1, tokens, width], Distribution::Default, &device))?;
    }
    let memory = layer.cache.memory();
    println!(
        "{} tokens in {} bytes, against {} in bf16",
        layer.cache.len(),
        memory.used_bytes,
        memory.bf16_bytes()
    );
    Ok(())
}
