//! The model over a shared pool: one pass for a ragged batch.

use super::Llama;
use crate::{AttentionInputs, Error};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_turboquant::{KvPool, SequenceId};

impl Llama {
    /// Runs the next tokens of each sequence in one pass, and returns the logits after each one's
    /// last, `[sequences, vocab_size]`.
    ///
    /// # Errors
    /// If they do not fit in the model's context or in the pool, or the pool is another model's.
    pub fn step(
        &self,
        pool: &mut KvPool,
        parts: &[(SequenceId, &[u32])],
    ) -> Result<Tensor<2>, Error> {
        if pool.layers() != self.blocks.len() {
            return Err(Error::ForeignCache { expected: self.blocks.len(), given: pool.layers() });
        }
        let (mut tokens, mut ends, mut counts) = (Vec::new(), Vec::new(), Vec::new());
        for &(sequence, own) in parts {
            self.config.check_context(pool.len(sequence)? + own.len())?;
            tokens.extend(own);
            ends.push(tokens.len() as i32 - 1);
            counts.push((sequence, own.len()));
        }
        let (count, rows) = (tokens.len(), self.padded_rows(tokens.len()));
        tokens.resize(rows, 0);
        ends.resize(self.padded_rows(parts.len()), 0);
        let mut hidden = self.embed(self.tokens(&[tokens])?);

        let mut step = pool.step(&counts)?;
        let mut positions: Vec<f32> =
            step.positions().into_iter().map(|position| position as f32).collect();
        positions.resize(rows, 0.0);
        let positions =
            Tensor::from_data(TensorData::new(positions, [rows]), (&self.device, DType::F32));
        let turns = self.rotary.turns_at(positions, hidden.dtype());
        for (layer, block) in self.blocks.iter().enumerate() {
            hidden =
                block.forward(hidden, &turns, |AttentionInputs { queries, keys, values }| {
                    let [queries, keys, values] = [queries, keys, values]
                        .map(|all| all.swap_dims(1, 2).flatten::<3>(0, 1).narrow(0, 0, count));
                    let mut output = step.forward(layer, queries, keys, values)?;
                    if let ([_, heads, dim], padding @ 1..) = (output.dims(), rows - count) {
                        let zeros =
                            Tensor::zeros([padding, heads, dim], (&self.device, output.dtype()));
                        output = Tensor::cat(vec![output, zeros], 0);
                    }
                    Ok(output.unsqueeze::<4>().swap_dims(1, 2))
                })?;
        }
        let ends = Tensor::<1, Int>::from_data(&ends[..], &self.device);
        Ok(self.head.forward(self.norm.forward(hidden.select(0, ends))).narrow(0, 0, parts.len()))
    }

    /// On a GPU burn tunes its products for each size that it meets, which takes seconds, so steps are
    /// padded to a few sizes. Up to 256 rows the time is that of reading the weights anyway.
    fn padded_rows(&self, rows: usize) -> usize {
        match rows {
            _ if self.device == Device::flex() => rows,
            0 | 1 => rows,
            2..=32 => 32,
            33..=256 => 256,
            _ => rows.next_power_of_two().max(1024),
        }
    }
}
