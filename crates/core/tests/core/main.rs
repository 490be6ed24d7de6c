//! Tests of the format and the CPU engine.

mod codec;
mod conformance;
mod format;
mod index;
mod layout;
mod recipes;
