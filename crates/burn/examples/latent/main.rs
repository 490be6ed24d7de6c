//! Runs a layer of latent attention, and prints what its cache takes. The layer is in `layer.rs`.

mod layer;

use burn::tensor::{Device, Distribution, Tensor};
use layer::{LatentAttention, Weights};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (width, device, normal) = (256, Device::flex(), Distribution::Normal(0.0, 1.0));
    let weights = Weights::random(width, |count| Tensor::random([count], normal, &device));
    let mut layer = LatentAttention::new(weights, "k8v4".parse()?, &device)?;
    for tokens in [2045, 1, 1, 1] {
        layer.forward(Tensor::random([1, tokens, width], normal, &device))?;
    }
    let (tokens, memory) = (layer.cache.len(), layer.cache.memory());
    println!(
        "{} bytes a token, against {} in bf16",
        memory.used_bytes / tokens,
        memory.bf16_bytes() / tokens
    );
    Ok(())
}
