//! Sizes of memory, as people type them.

use bytesize::ByteSize;

/// `24GB` is 24 × 10⁹ bytes, and `24 GiB` 24 × 2³⁰.
pub fn bytes(text: &str) -> Result<usize, String> {
    const LARGEST: u64 = 1 << 50;
    match text.trim().parse() {
        // Nobody means so few bytes.
        Ok(ByteSize(1..1000)) if text.trim().parse::<f64>().is_ok() => {
            Err(format!("expected a unit, as in {}GB", text.trim()))
        }
        Ok(ByteSize(bytes @ 1..=LARGEST)) => {
            usize::try_from(bytes).map_err(|error| error.to_string())
        }
        _ => Err("expected a size such as 512MB, 24GB or 24 GiB, up to 1 PiB".into()),
    }
}

#[test]
fn a_small_number_needs_its_unit() {
    assert_eq!(bytes("24"), Err("expected a unit, as in 24GB".into()));
    assert_eq!(["24B", "24000", " 24 gib"].map(bytes), [24, 24_000, 24 << 30].map(Ok));
}
