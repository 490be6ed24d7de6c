//! Input for parsers: what was good, with a few seeded faults.

use turboquant_core::SplitMix64;

const PIECES: [&str; 16] = [
    "0",
    "1",
    "-1",
    "33",
    "4096",
    "4294967296",
    "18446744073709551615",
    "1e40",
    "nan",
    "+",
    "/",
    "=",
    ",",
    "\"",
    "\n",
    "é",
];

/// 2,000 variants of `good`, or as many as `TURBOQUANT_FUZZ_ROUNDS` says.
pub fn mutations(good: &[u8], seed: u64) -> impl Iterator<Item = Vec<u8>> {
    let rounds = std::env::var("TURBOQUANT_FUZZ_ROUNDS")
        .map_or(2000, |rounds| rounds.parse().expect("it is a count"));
    let mut random = SplitMix64::new(seed);
    (0..rounds).map(move |_| {
        let (mut bytes, mut below) =
            (good.to_vec(), |bound: usize| random.next_u64() as usize % bound);
        for _ in 0..=below(3) {
            let start = below(bytes.len() + 1);
            let (place, piece) =
                (start..bytes.len().min(start + below(4)), PIECES[below(PIECES.len())]);
            match below(8) {
                0 => bytes.truncate(start),
                1 => bytes[place].fill(below(256) as u8),
                2 => _ = bytes.drain(place),
                _ => _ = bytes.splice(place, piece.bytes()),
            }
        }
        bytes
    })
}
