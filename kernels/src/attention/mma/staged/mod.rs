//! The routines for long chunks of queries, which are bound by arithmetic and not by memory.
//!
//! One kernel expands a slab of the codes into 16-bit tiles, in the order of their fragments. Another runs flash attention
//! over those, with nothing left to do for each token. After the last slab it adds the exact tokens and writes the output, so
//! there is no merge.

mod attend;
mod by_planes;
mod by_warpgroups;
mod exact;
mod expand;
mod fragments;
mod logits;
mod offsets;
mod queries;
mod results;
mod ring;
pub(in crate::attention) mod routine;
mod slab;
mod softmax;
mod tiling;
