//! A layer of latent attention (MLA), as DeepSeek has it, in its absorbed form.

use burn::tensor::{Device, Tensor};
use burn_turboquant::{Error, Format, QuantizedKv, QuantizedKvConfig};

pub const HEADS: usize = 16;
/// Channels of an expanded head's value, and of the part of its key that has no position.
pub const HEAD_DIM: usize = 128;
pub const LATENT_DIM: usize = 512;
pub const ROPE_DIM: usize = 64;

/// Each is `[inputs, outputs]`, and has a matrix for each head if it has three dims.
#[derive(Clone)]
pub struct Weights {
    /// To `HEAD_DIM + ROPE_DIM` channels.
    pub query: Tensor<3>,
    /// To `LATENT_DIM + ROPE_DIM` channels, which all heads share.
    pub down: Tensor<2>,
    /// From the latent to a head's key.
    pub key: Tensor<3>,
    /// From the latent to a head's value.
    pub value: Tensor<3>,
    /// From a head's value.
    pub output: Tensor<3>,
}

impl Weights {
    /// `normal` gives so many draws from the standard normal distribution.
    pub fn random(width: usize, mut normal: impl FnMut(usize) -> Tensor<1>) -> Self {
        let mut matrices = |dims @ [heads, from, to]: [usize; 3]| {
            normal(heads * from * to).reshape(dims) / (from as f32).sqrt()
        };
        Self {
            query: matrices([HEADS, width, HEAD_DIM + ROPE_DIM]),
            down: matrices([1, width, LATENT_DIM + ROPE_DIM]).squeeze_dim(0),
            key: matrices([HEADS, LATENT_DIM, HEAD_DIM]),
            value: matrices([HEADS, LATENT_DIM, HEAD_DIM]),
            output: matrices([HEADS, HEAD_DIM, width]),
        }
    }
}

pub struct LatentAttention {
    weights: Weights,
    pub cache: QuantizedKv,
}

impl LatentAttention {
    pub fn new(weights: Weights, format: Format, device: &Device) -> Result<Self, Error> {
        let config = QuantizedKvConfig::latent(LATENT_DIM, ROPE_DIM)
            .with_format(format)
            .with_scale(1.0 / ((HEAD_DIM + ROPE_DIM) as f32).sqrt());
        Ok(Self { weights, cache: config.init(device)? })
    }

    /// `x` is `[batch, tokens, width]`.
    pub fn forward(&mut self, x: Tensor<3>) -> Result<Tensor<3>, Error> {
        let (Weights { query, down, key, value, output }, x) =
            (self.weights.clone(), x.unsqueeze_dim::<4>(1));
        let parts = |both: Tensor<4>, dim| {
            (both.clone().narrow(3, 0, dim), rope(both.narrow(3, dim, ROPE_DIM), self.cache.len()))
        };
        let (plain, query_rope) = parts(x.clone().matmul(query.unsqueeze()), HEAD_DIM);
        let (latent, key_rope) = parts(x.matmul(down.unsqueeze()), LATENT_DIM);
        let latent = latent.clone() / (latent.square().mean_dim(3) + 1e-6).sqrt();

        // The keys' matrix moves to the queries, and the values' to the output, so no head is ever expanded.
        let absorbed = plain.matmul(key.swap_dims(1, 2).unsqueeze());
        let queries = Tensor::cat(vec![absorbed, query_rope], 3);
        let attended = self.cache.forward(queries, key_rope, latent)?;
        Ok(attended.matmul(value.unsqueeze()).matmul(output.unsqueeze()).sum_dim(1).squeeze_dim(1))
    }
}

/// Turns channel `i` with channel `i + ROPE_DIM / 2`, by the angles of the positions from `first`.
fn rope(x: Tensor<4>, first: usize) -> Tensor<4> {
    let (tokens, half) = (x.dims()[2], ROPE_DIM / 2);
    let table = |of: fn(f64) -> f64| {
        let angle = |at: usize| {
            (first + at / half) as f64 * 1e4f64.powf(-((at % half) as f64) / half as f64)
        };
        let entries: Vec<f32> = (0..tokens * half).map(|at| of(angle(at)) as f32).collect();
        Tensor::<1>::from_data(&entries[..], &x.device()).reshape([1, 1, tokens, half])
    };
    let (cos, sin) = (table(f64::cos), table(f64::sin));
    let (low, high) = (x.clone().narrow(3, 0, half), x.narrow(3, half, half));
    let turned = low.clone() * cos.clone() - high.clone() * sin.clone();
    Tensor::cat(vec![turned, high * cos + low * sin], 3)
}
