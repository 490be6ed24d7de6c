//! Caches on another machine, through burn's remote backend.
//!
//! A [`QuantizedKv`](crate::QuantizedKv) or a [`KvPool`](crate::KvPool) that is made on a remote device keeps its pages
//! there. The worker must be a [`server`] of the same release.

mod client;
mod message;
mod worker;

pub(crate) use client::{has_memory_for, limits};
pub use worker::server;
