//! Tests of the format and the CPU engine.

mod codec;
mod conformance;
mod file;
mod format;
mod fuzz;
mod index;
mod layout;
mod protection;
mod recipes;
