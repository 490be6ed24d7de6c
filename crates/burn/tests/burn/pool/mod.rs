//! `KvPool`, against a cache of its own for each sequence.

mod drafts;
mod graphs;
mod prefixes;
mod random;
mod sequences;
mod sessions;
mod steps;
pub mod support;

pub fn register(devices: &mut crate::Devices) {
    drafts::register(devices);
    graphs::register(devices);
    steps::register(devices);
    prefixes::register(devices);
    random::register(devices);
    sequences::register(devices);
    sessions::register(devices);
}
