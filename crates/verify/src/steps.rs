//! Making a case's calls into steps, as a server would: packed tokens, shuffled pages, and slots in another order.

use crate::{Cache, Failure, HostTensor, Setup, Stepping};
use std::ops::Range;
use turboquant_core::{Mask, Masking, Operation, Side, StepSequence};
use turboquant_runtime::{Request, Softmax};

/// The rows of a bucket are a multiple of this, so that some are unused.
const BUCKET_ROWS: usize = 16;

/// The tensors of a step.
pub(crate) struct Inputs {
    pub queries: Option<HostTensor>,
    pub chunk: Option<[HostTensor; 2]>,
    pub is_in_bucket: bool,
}

/// One layer's memory, and the engine that runs it.
pub(crate) trait Layer {
    /// Returns the output, if the step has queries.
    fn run(
        &mut self,
        request: Request,
        inputs: Inputs,
        softmax: &Softmax,
    ) -> Result<Option<HostTensor>, Failure>;

    fn dequantize(
        &mut self,
        request: Request,
        side: Side,
        dims: [usize; 4],
    ) -> Result<HostTensor, Failure>;

    fn pages(&mut self) -> Result<Vec<u32>, Failure>;

    fn exact(&mut self) -> Result<Vec<f32>, Failure>;
}

pub(crate) struct Steps<L> {
    layer: L,
    setup: Setup,
    length: usize,
}

impl<L: Layer> Steps<L> {
    pub fn new(layer: L, setup: &Setup) -> Self {
        Self { layer, setup: setup.clone(), length: 0 }
    }

    fn sequence(&self, index: usize, length: usize, tokens: Range<usize>) -> StepSequence {
        let table = &self.setup.table;
        StepSequence {
            slot: (table.sequences() - 1 - index) as u32,
            ..table.in_step(index, length, tokens)
        }
    }

    /// Each step's share of each sequence's `tokens`.
    fn shares(&self, tokens: usize, is_whole: bool) -> [Vec<Range<usize>>; 2] {
        let cut = |sequence: usize| match self.setup.stepping {
            Stepping::Whole => tokens,
            _ if is_whole => tokens,
            _ => [1, tokens - 1, 0, tokens, tokens / 3][sequence % 5],
        };
        let cuts = (0..self.setup.table.sequences()).map(cut);
        [cuts.clone().map(|cut| 0..cut).collect(), cuts.map(|cut| cut..tokens).collect()]
    }

    fn call(
        &mut self,
        operation: Operation,
        masks: &[Mask],
        queries: Option<&HostTensor>,
        chunk: Option<[&HostTensor; 2]>,
        scale: f32,
    ) -> Result<HostTensor, Failure> {
        let [sequences, heads, tokens, _] =
            queries.or(chunk.map(|[keys, _]| keys)).expect("a call has tensors").dims();
        let Setup { sparse_values, soft_cap, ref sink_logits, precision, stepping, layout, .. } =
            self.setup;
        let softmax = Softmax {
            scale,
            soft_cap,
            sink_logits: sink_logits.as_deref().map(Into::into),
            sparse_values,
        };
        let mut results = vec![Vec::new(); sequences * heads];
        for shares in self
            .shares(tokens, !masks.is_empty())
            .into_iter()
            .filter(|shares| shares.iter().any(|share| !share.is_empty()))
        {
            let is_in_bucket = stepping == Stepping::MixedInBucket
                && operation != Operation::Append
                && tokens <= operation.short_tokens();
            let packing = Packing::new(&shares, stepping == Stepping::MixedPadded, is_in_bucket);
            let in_step = |(index, share): (usize, &Range<usize>)| {
                let done = if operation.appends() { share.start } else { 0 };
                let own = self.sequence(index, self.length + done, packing.tokens[index].clone());
                StepSequence { mask: masks.get(index).cloned().unwrap_or_default(), ..own }
            };
            let request = Request {
                sequences: shares.iter().enumerate().map(in_step).collect(),
                operation,
                precision,
            };
            let pack = |tensor| packing.pack(tensor, &shares);
            let inputs = Inputs {
                queries: queries.map(pack),
                chunk: chunk.map(|sides| sides.map(pack)),
                is_in_bucket,
            };
            let Some(output) = self.layer.run(request, inputs, &softmax)? else { continue };
            for (stream, result) in results.iter_mut().enumerate() {
                let (sequence, head) = (stream / heads, stream % heads);
                let own = packing.tokens[sequence].clone();
                result.extend(
                    own.flat_map(|token| output.vector(sequence % packing.rows, head, token)),
                );
            }
        }
        self.length += if operation.appends() { tokens } else { 0 };
        let dim = operation.queries(tokens).map_or(0, |_| layout.values().dim);
        Ok(HostTensor::new([sequences, heads, tokens, dim], results.concat()))
    }

    fn group(&self, queries: &HostTensor) -> usize {
        queries.dims()[1] / self.setup.layout.kv_heads()
    }
}

/// Where each sequence's tokens are in a step's tensors.
struct Packing {
    rows: usize,
    width: usize,
    tokens: Vec<Range<usize>>,
}

impl Packing {
    fn new(shares: &[Range<usize>], is_padded: bool, is_in_bucket: bool) -> Self {
        if is_padded {
            let width = shares.iter().map(Range::len).fold(0, usize::max);
            return Self {
                rows: shares.len(),
                width,
                tokens: shares.iter().map(|share| width - share.len()..width).collect(),
            };
        }
        let mut end = 0;
        let next = |share: &Range<usize>| {
            end += share.len();
            end - share.len()..end
        };
        let tokens = shares.iter().map(next).collect();
        Self {
            rows: 1,
            width: if is_in_bucket { (end + 1).next_multiple_of(BUCKET_ROWS) } else { end },
            tokens,
        }
    }

    /// Tokens of no sequence are NaN.
    fn pack(&self, tensor: &HostTensor, shares: &[Range<usize>]) -> HostTensor {
        let [_, heads, _, dim] = tensor.dims();
        let mut data = vec![f32::NAN; self.rows * heads * self.width * dim];
        for (sequence, (share, tokens)) in shares.iter().zip(&self.tokens).enumerate() {
            for head in 0..heads {
                for (from, to) in share.clone().zip(tokens.clone()) {
                    let first = ((sequence % self.rows * heads + head) * self.width + to) * dim;
                    data[first..][..dim].copy_from_slice(tensor.vector(sequence, head, from));
                }
            }
        }
        HostTensor::new([self.rows, heads, self.width, dim], data)
    }
}

impl<L: Layer> Cache for Steps<L> {
    fn append_with(
        &mut self,
        queries: Option<&HostTensor>,
        keys: &HostTensor,
        values: &HostTensor,
    ) -> Result<(), Failure> {
        self.call(Operation::Append, &[], queries, Some([keys, values]), 1.0).map(drop)
    }

    fn forward(
        &mut self,
        queries: &HostTensor,
        keys: &HostTensor,
        values: &HostTensor,
        scale: f32,
    ) -> Result<HostTensor, Failure> {
        self.call(
            Operation::Forward { group: self.group(queries) },
            &[],
            Some(queries),
            Some([keys, values]),
            scale,
        )
    }

    fn masked(
        &mut self,
        operation: Operation,
        masks: &[Mask],
        [queries, keys, values]: [&HostTensor; 3],
        scale: f32,
    ) -> Result<HostTensor, Failure> {
        self.call(operation, masks, Some(queries), Some([keys, values]), scale)
    }

    fn attend(&mut self, queries: &HostTensor, scale: f32) -> Result<HostTensor, Failure> {
        self.call(
            Operation::Attend { group: self.group(queries), masking: Masking::Full },
            &[],
            Some(queries),
            None,
            scale,
        )
    }

    fn dequantize(&mut self, side: Side, length: usize) -> Result<HostTensor, Failure> {
        let Setup { layout, ref table, precision, .. } = self.setup;
        let sequences =
            (0..table.sequences()).map(|index| self.sequence(index, length, 0..length)).collect();
        let dims = [table.sequences(), layout.kv_heads(), length, layout.side(side).dim];
        self.layer.dequantize(
            Request { sequences, operation: Operation::Append, precision },
            side,
            dims,
        )
    }

    fn pool(&mut self) -> Result<Vec<u32>, Failure> {
        self.layer.pages()
    }

    fn exact(&mut self) -> Result<Vec<f32>, Failure> {
        let Setup { layout, ref table, .. } = self.setup;
        let slot = layout.kv_heads() * layout.exact_elements_per_head();
        Ok(self
            .layer
            .exact()?
            .chunks_exact(slot)
            .take(table.sequences())
            .rev()
            .flatten()
            .copied()
            .collect())
    }
}
