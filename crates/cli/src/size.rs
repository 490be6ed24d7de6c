//! Sizes of memory, as people type them.

use bytesize::ByteSize;

/// `24GB` is 24 × 10⁹ bytes, and `24 GiB` 24 × 2³⁰.
pub fn bytes(text: &str) -> Result<usize, String> {
    const LARGEST: u64 = 1 << 50;
    match text.trim().parse() {
        Ok(ByteSize(bytes @ 1..=LARGEST)) => {
            usize::try_from(bytes).map_err(|error| error.to_string())
        }
        _ => Err("expected a size such as 512MB, 24GB or 24 GiB, up to 1 PiB".into()),
    }
}
