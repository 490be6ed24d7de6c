//! What a caller lends to one layer, and whether it suits that.

use crate::Error;
use std::fmt;
use turboquant_core::{
    Layout, MAX_TOKENS, Mask, Masking, Operation, PageTable, Precision, Side, StepSequence,
};
use turboquant_runtime::Request;

/// Planes of `[sequences, kv_heads]` words in a cache's counts: the lengths, and then zeros for the kernels to count on.
pub const COUNT_PLANES: usize = 17;

/// What a call does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Stores the keys and values, with any queries.
    Append,
    /// Stores them, and attends causally.
    Forward,
    /// Attends as that does, where they are the last tokens already.
    Reread,
    /// Attends with queries that see every token.
    Attend {
        /// Whether the last token takes the last of them for its own, since it was appended with none.
        keeps_queries: bool,
    },
    /// Writes one side's latest tokens to the output.
    Dequantize(Side),
}

/// One of a call's tensors, in the order that it has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are their names")]
pub enum Role {
    Queries,
    Keys,
    Values,
    SinkLogits,
    Output,
    LogSumExp,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Queries => "queries",
            Self::Keys => "keys",
            Self::Values => "values",
            Self::SinkLogits => "sink logits",
            Self::Output => "outputs",
            Self::LogSumExp => "log-sum-exps",
        })
    }
}

/// Contiguous bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "they are their names")]
pub struct Buffer {
    pub address: usize,
    pub bytes: usize,
}

/// `[sequences, heads, tokens, dim]`, with strides that count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "they are their names")]
pub struct Tensor {
    pub address: usize,
    pub dims: [usize; 4],
    pub strides: [usize; 4],
    pub precision: Precision,
}

impl Tensor {
    /// From its first element to its last.
    pub(crate) fn span(&self) -> Buffer {
        let last: usize = self
            .dims
            .iter()
            .zip(self.strides)
            .map(|(dim, step)| dim.saturating_sub(1) * step)
            .sum();
        Buffer {
            address: self.address,
            bytes: usize::from(!self.dims.contains(&0)) * (last + 1) * self.precision.bytes(),
        }
    }
}

/// A step of sequences that each own as many pages, and whose lengths the cache counts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    /// What it does.
    pub action: Action,
    /// The pages as `[pages, sequences]`, each sequence's exact tokens, and the [counts](COUNT_PLANES).
    pub memory: [Buffer; 3],
    /// The type of the exact tokens.
    pub precision: Precision,
    /// By their [`Role`].
    pub tensors: [Option<Tensor>; 6],
    /// For each sequence, its first token in the tensors. Those before are padding, and are left alone.
    pub starts: Vec<usize>,
    /// For each sequence, the length afterwards to plan for. Any gives the right result.
    pub contexts: Vec<usize>,
    /// A sequence, a start and an end in the tensors, of each span of tokens that attend both ways. Each sequence's are in order.
    pub spans: Vec<[usize; 3]>,
}

impl Call {
    pub(crate) fn tensor(&self, role: Role) -> Option<Tensor> {
        self.tensors[role as usize]
    }

    /// What the engine is asked, if every buffer suits `layout` and the others.
    pub(crate) fn request(&self, layout: Layout) -> Result<Request, Error> {
        let (operation, tokens) = self.check_tensors(layout)?;
        let table = self.table(layout).ok_or(Error::Memory)?;
        let in_step = |(sequence, (&start, &context)): (usize, (&usize, &usize))| {
            let own = start.min(tokens)..tokens;
            let added = if operation.appends() { own.len() } else { 0 };
            let spans = self.spans.iter().filter(|span| span[0] == sequence);
            let mask = Mask::spans_among(spans.map(|&[_, first, end]| first..end), &own)?;
            let length = context.min(MAX_TOKENS).saturating_sub(added);
            Ok(StepSequence { mask, ..table.in_step(sequence, length, own) })
        };
        let sequences = self.starts.iter().zip(&self.contexts).enumerate().map(in_step);
        let sequences = sequences.collect::<Result<_, Error>>()?;
        Ok(Request { sequences, operation, precision: self.precision })
    }

    fn table(&self, layout: Layout) -> Option<PageTable> {
        let ([pages, exact, counts], sequences) = (self.memory, self.starts.len());
        let streams = sequences * layout.kv_heads();
        let suits = exact.bytes
            == streams * layout.exact_elements_per_head() * self.precision.bytes()
            && counts.bytes == 4 * streams * COUNT_PLANES
            && self.contexts.len() == sequences
            && self.memory.iter().all(|buffer| buffer.address.is_multiple_of(16));
        let each = pages.bytes.checked_div(4 * sequences * layout.page_words())?;
        PageTable::interleaved(sequences, each).ok().filter(|_| suits)
    }

    /// Also gives the tokens in each.
    fn check_tensors(&self, layout: Layout) -> Result<(Operation, usize), Error> {
        let (shape, sequences) = (layout.shape(), self.starts.len());
        let given = |role| {
            self.tensor(role).filter(|own| !own.dims.contains(&0)).ok_or(Error::Missing { role })
        };
        let check = |role, expected, precision| match given(role)? {
            Tensor { dims: given, .. } if given != expected => {
                Err(Error::Shape { role, expected, given })
            }
            Tensor { precision: given, .. } if given != precision => {
                Err(Error::Precision { role, expected: precision, given })
            }
            _ => Ok(()),
        };
        let leader = match self.action {
            Action::Append | Action::Forward | Action::Reread => Role::Keys,
            Action::Attend { .. } => Role::Queries,
            Action::Dequantize(_) => Role::Output,
        };
        let tokens = given(leader)?.dims[2];
        let of_heads =
            |role, heads, dim| check(role, [sequences, heads, tokens, dim], self.precision);

        if leader == Role::Keys {
            of_heads(Role::Keys, shape.kv_heads, shape.key_dim)?;
            of_heads(Role::Values, shape.kv_heads, shape.value_dim)?;
        }
        let heads = self.tensor(Role::Queries).map_or(shape.kv_heads, |queries| queries.dims[1]);
        if !heads.is_multiple_of(shape.kv_heads) {
            return Err(Error::HeadGroups { query_heads: heads, kv_heads: shape.kv_heads });
        }
        let group = heads / shape.kv_heads;
        let (operation, output_dim) = match self.action {
            Action::Append => (Operation::Append, None),
            Action::Dequantize(side) => (Operation::Append, Some(layout.side(side).dim)),
            Action::Forward => (Operation::Forward { group }, Some(shape.value_dim)),
            Action::Reread => (Operation::Reread { group }, Some(shape.value_dim)),
            Action::Attend { .. } => {
                (Operation::Attend { group, masking: Masking::Full }, Some(shape.value_dim))
            }
        };
        if operation != Operation::Append || self.tensor(Role::Queries).is_some() {
            of_heads(Role::Queries, heads, layout.query_dim())?;
        }
        output_dim.map(|dim| of_heads(Role::Output, heads, dim)).transpose()?;
        for (role, dims) in
            [(Role::SinkLogits, [1, heads, 1, 1]), (Role::LogSumExp, [sequences, heads, tokens, 1])]
        {
            self.tensor(role).map(|_| check(role, dims, Precision::F32)).transpose()?;
        }
        Ok((operation, tokens))
    }
}
