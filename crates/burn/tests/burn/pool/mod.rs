//! `KvPool`, against a cache of its own for each sequence.

mod prefixes;
mod random;
mod sequences;
mod sessions;
pub mod support;

pub fn register(devices: &mut crate::Devices) {
    prefixes::register(devices);
    random::register(devices);
    sequences::register(devices);
    sessions::register(devices);
}
