use turboquant_core::{Format, HeadShape, Layout, PageError, PageTable, Precision, ShapeError};

fn layout(format: &str, dim: usize) -> Layout {
    Layout::new(format.parse().unwrap(), HeadShape::new(8, dim)).unwrap()
}

#[test]
fn sizes_are_those_of_the_format() {
    let default = layout("k4v4", 128);
    assert_eq!(default.token_bytes(), 134);
    assert_eq!(4 * default.block_words(), 128 * 134 + 512);
    assert_eq!(default.page_bits_per_value(), 4.3125);
    assert_eq!(layout("k2.5v2", 128).token_bytes(), 40 + 32 + 6);
    // 980 coded tokens in 8 pages, 36 exact ones with a query each, and the balance.
    assert_eq!(
        default.used_bytes(1000, Precision::Bf16),
        8 * (980 * 134 + 8 * 512 + 36 * 768 + 272)
    );
    let smaller = |format| 16.0 / layout(format, 128).page_bits_per_value();
    assert!(smaller("k4v4") > 3.6 && smaller("k2.5v2") > 6.0);
}

#[test]
fn sizes_include_padding() {
    assert_eq!(layout("k4v4", 80).token_bytes(), 48 + 48 + 6);
    assert_eq!(layout("k2.5v2", 96).token_bytes(), 32 + 24 + 6);
}

#[test]
fn bad_shapes_are_refused() {
    let new = |heads, dim| Layout::new(Format::default(), HeadShape::new(heads, dim));
    for given in [0, 63, 578, usize::MAX - 1] {
        assert_eq!(new(8, given), Err(ShapeError::HeadDim { given, max: 576 }));
    }
    assert_eq!(new(0, 64).unwrap_err().to_string(), "expected 1 to 1024 KV heads, got 0");
}

#[test]
fn a_longer_table_keeps_each_sequences_pages() {
    let (short, long) =
        (PageTable::interleaved(3, 2).unwrap(), PageTable::interleaved(3, 4).unwrap());
    assert_eq!(long.row(1), [1, 4, 7, 10]);
    for sequence in 0..3 {
        assert!(long.row(sequence).starts_with(short.row(sequence)));
    }
}

#[test]
fn a_table_needs_pages_that_can_be_numbered() {
    assert_eq!(PageTable::interleaved(0, 5), Err(PageError::Empty));
    let (sequences, pages) = (1 << 16, 1 << 16);
    assert_eq!(
        PageTable::interleaved(sequences, pages),
        Err(PageError::TooManyPages { sequences, pages })
    );
}
