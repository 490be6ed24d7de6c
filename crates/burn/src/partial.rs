//! Attention over some of a sequence's tokens, and joining such parts.

use crate::Error;
use crate::tensors::moved;
use burn::tensor::{DType, Tensor};

/// The attention of some queries over the tokens of one cache. Parts over different tokens, on any
/// devices, [merge](Self::merge) into attention over all of them.
///
/// ```
/// use burn::tensor::{Device, Distribution, Tensor};
/// use burn_turboquant::QuantizedKvConfig;
///
/// let device = Device::flex();
/// let random = |tokens| Tensor::<4>::random([1, 2, tokens, 64], Distribution::Default, &device);
/// let config = QuantizedKvConfig::new(2, 64);
/// let (mut early, mut late) = (config.init(&device)?, config.init(&device)?);
/// early.append(random(500), random(500))?;
///
/// let queries = random(3);
/// let own = late.forward_partial(queries.clone(), random(3), random(3))?;
/// let output = own.merge(early.attend_partial(queries)?)?.output;
/// assert_eq!(output.dims(), [1, 2, 3, 64]);
/// # Ok::<(), burn_turboquant::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Partial {
    /// `[batch, heads, tokens, value_dim]`.
    pub output: Tensor<4>,
    /// Of each query's logits, in f32: `[batch, heads, tokens, 1]`.
    pub log_sum_exp: Tensor<4>,
}

impl Partial {
    /// Attention over the tokens of both, on this one's device and in its dtype.
    ///
    /// # Errors
    /// If they are not of the same queries' shape, or the other's device has failed.
    pub fn merge(self, other: Self) -> Result<Self, Error> {
        let (first, device, dtype) =
            (self.output.dims(), self.output.device(), self.output.dtype());
        let sums = [first[0], first[1], first[2], 1];
        for (tensor, first) in
            [(&other.output, first), (&self.log_sum_exp, sums), (&other.log_sum_exp, sums)]
        {
            if tensor.dims() != first {
                return Err(Error::Partials { first, other: tensor.dims() });
            }
        }
        let [own, own_sum, others, others_sum] =
            [self.output, self.log_sum_exp, other.output, other.log_sum_exp]
                .map(|tensor| moved(tensor.cast(DType::F32), &device));
        let [own, own_sum, others, others_sum] = [own?, own_sum?, others?, others_sum?];
        let largest = own_sum.clone().max_pair(others_sum.clone());
        let [own_weight, others_weight] =
            [own_sum, others_sum].map(|sum| (sum - largest.clone()).exp());
        let total = own_weight.clone() + others_weight.clone();
        let output = (own * own_weight + others * others_weight) / total.clone();
        Ok(Self { output: output.cast(dtype), log_sum_exp: largest + total.log() })
    }
}
