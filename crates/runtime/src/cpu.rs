//! Running a step on the host, over borrowed slices.
//!
//! The caller has checked shapes and room: a slice of the wrong length panics.

use crate::{Request, Softmax};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use turboquant_core::cpu::{self, Buffers};
use turboquant_core::{Element, Layout, Operation, Side, StepSequence};

/// The cache of one layout on the processor.
#[derive(Debug)]
pub struct CpuEngine {
    layout: Layout,
    inner: cpu::Engine,
}

/// A layer's memory, as its layout describes it.
pub struct Memory<'a, E> {
    /// Its pages.
    pub pages: &'a mut [u32],
    /// The exact tokens of each slot.
    pub exact: &'a mut [E],
}

/// A contiguous `[sequences, heads, tokens, dim]` tensor. If its first dimension is 1, all sequences share it.
#[derive(Clone, Copy)]
pub struct View<T> {
    /// Its elements.
    pub data: T,
    /// Its shape.
    pub dims: [usize; 4],
    /// Whether its memory has the tokens before the heads.
    pub is_token_major: bool,
}

impl<T> View<T> {
    /// One whose memory is in the order of its dimensions.
    pub fn new(data: T, dims: [usize; 4]) -> Self {
        Self { data, dims, is_token_major: false }
    }
}

impl<E> View<&mut [E]> {
    fn shared(&self) -> View<&[E]> {
        View { data: self.data, dims: self.dims, is_token_major: self.is_token_major }
    }
}

/// The tensors of a step. Those that its operation does not use may be missing.
pub struct Tensors<'a, E> {
    /// An append's are what its keys are protected by.
    pub queries: Option<View<&'a [E]>>,
    /// The keys and the values.
    pub chunk: Option<[View<&'a [E]>; 2]>,
    /// The tokens of no sequence are left as they are.
    pub output: Option<View<&'a mut [E]>>,
    /// `[sequences, heads, tokens, 1]`. With it, an old tier adds to the recent one's results, which it and the output must hold.
    pub log_sum_exp: Option<View<&'a mut [f32]>>,
}

/// The sequences that get as many tokens, which the codec and attention take together.
struct Group {
    indices: Vec<usize>,
    sequences: Vec<StepSequence>,
    tokens: usize,
}

impl Group {
    fn all(request: &Request) -> impl Iterator<Item = Self> {
        let mut by_tokens = BTreeMap::<usize, Vec<usize>>::new();
        for (index, sequence) in request.sequences.iter().enumerate() {
            by_tokens.entry(sequence.tokens.len()).or_default().push(index);
        }
        by_tokens.into_iter().filter(|&(tokens, _)| tokens > 0).map(|(tokens, indices)| Self {
            sequences: indices.iter().map(|&index| request.sequences[index].clone()).collect(),
            indices,
            tokens,
        })
    }

    /// Its vectors of a tensor, by sequence, head and token.
    fn vectors<T>(&self, view: &View<T>) -> impl Iterator<Item = Range<usize>> + use<'_, T> {
        let View { dims: [rows, heads, tokens, dim], is_token_major, .. } = *view;
        let [head_stride, token_stride] = if is_token_major { [1, heads] } else { [tokens, 1] };
        self.indices.iter().zip(&self.sequences).flat_map(move |(index, sequence)| {
            let first = index % rows * heads * tokens;
            let of_head = move |head| {
                sequence
                    .tokens
                    .clone()
                    .map(move |token| first + head * head_stride + token * token_stride)
            };
            (0..heads).flat_map(of_head).map(move |vector| vector * dim..(vector + 1) * dim)
        })
    }

    fn gather<'a, E: Clone>(&self, view: View<&'a [E]>) -> Cow<'a, [E]> {
        if [view.dims[0], view.dims[2]] == [self.indices.len(), self.tokens] && !view.is_token_major
        {
            return view.data.into();
        }
        self.vectors(&view).map(|vector| &view.data[vector]).collect::<Vec<_>>().concat().into()
    }

    fn scatter<E: Copy>(&self, own: &[E], view: &mut View<&mut [E]>) {
        for (vector, own) in self.vectors(view).zip(own.chunks_exact(view.dims[3])) {
            view.data[vector].copy_from_slice(own);
        }
    }

    fn buffers<'a, E>(&'a self, memory: &'a mut Memory<E>) -> Buffers<'a, E> {
        Buffers { pool: memory.pages, exact: memory.exact, sequences: &self.sequences }
    }
}

impl CpuEngine {
    /// Prepares the rotations and tables of `layout`.
    pub fn new(layout: Layout) -> Self {
        Self { layout, inner: cpu::Engine::new(layout) }
    }

    /// Its layout.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Runs a step on one layer.
    pub fn run<E: Element>(
        &self,
        request: &Request,
        mut memory: Memory<E>,
        mut tensors: Tensors<E>,
        softmax: &Softmax,
    ) {
        for mut group in Group::all(request) {
            if let Operation::Reread { .. } = request.operation {
                group.sequences.iter_mut().for_each(|sequence| sequence.length -= group.tokens);
            }
            let queries = tensors.queries.map(|view| group.gather(view)).unwrap_or_default();
            let sides = tensors.chunk.map(|sides| sides.map(|view| group.gather(view)));
            let chunk = sides.as_ref().map(|[keys, values]| cpu::Chunk {
                keys,
                values,
                queries: &queries,
                tokens: group.tokens,
            });
            let cache = &mut group.buffers(&mut memory);
            let Some(shape) = request.operation.queries(group.tokens) else {
                self.inner.append(cache, chunk.expect("an append has keys and values"));
                continue;
            };
            let mut queries = cpu::Queries::new(&queries, shape, softmax.scale);
            (queries.sparse_values, queries.soft_cap) = (softmax.sparse_values, softmax.soft_cap);
            queries.sink_logits = softmax.sink_logits.as_deref();
            let mut attended = match (request.operation, chunk) {
                (Operation::Forward { .. }, Some(chunk)) => {
                    self.inner.forward(cache, chunk, queries)
                }
                (Operation::Draft { .. }, Some(chunk)) => self.inner.draft(cache, chunk, queries),
                (Operation::Reread { .. }, Some(chunk)) => self.inner.reread(cache, chunk, queries),
                _ => self.inner.attend(cache, queries),
            };
            if let (Some(_), Some(output), Some(sums)) =
                (self.layout.old_age(), &tensors.output, &tensors.log_sum_exp)
            {
                attended.merge(&group.gather(output.shared()), &group.gather(sums.shared()));
            }
            tensors.output.iter_mut().for_each(|view| group.scatter(&attended.output, view));
            tensors
                .log_sum_exp
                .iter_mut()
                .for_each(|view| group.scatter(&attended.log_sum_exp, view));
        }
    }

    /// Gives each sequence's last token the last of its `queries`, as if it had been appended with them.
    pub fn keep_queries<E: Element>(
        &self,
        request: &Request,
        mut memory: Memory<E>,
        queries: View<&[E]>,
    ) {
        for group in Group::all(request) {
            self.inner.keep_queries(
                &mut group.buffers(&mut memory),
                &group.gather(queries),
                group.tokens,
            );
        }
    }

    /// Writes one side of each sequence to its tokens of `output`, as its last query reads them. They end `behind` its
    /// last token.
    pub fn dequantize<E: Element>(
        &self,
        request: &Request,
        mut memory: Memory<E>,
        side: Side,
        behind: usize,
        mut output: View<&mut [E]>,
    ) {
        for (alone, positions) in each_behind(request, behind) {
            alone.scatter(
                &self.inner.dequantize(&alone.buffers(&mut memory), side, positions),
                &mut output,
            );
        }
    }

    /// Puts what such tokens decode to in their exact slots.
    pub fn refill<E: Element>(&self, request: &Request, mut memory: Memory<E>, behind: usize) {
        for (alone, positions) in each_behind(request, behind) {
            self.inner.refill(&mut alone.buffers(&mut memory), positions);
        }
    }
}

fn each_behind(request: &Request, behind: usize) -> impl Iterator<Item = (Group, Range<usize>)> {
    let sequences =
        request.sequences.iter().enumerate().filter(|(_, sequence)| !sequence.tokens.is_empty());
    sequences.map(move |(index, sequence)| {
        let (tokens, end) = (sequence.tokens.len(), sequence.length - behind);
        (
            Group { indices: vec![index], sequences: vec![sequence.clone()], tokens },
            end - tokens..end,
        )
    })
}
