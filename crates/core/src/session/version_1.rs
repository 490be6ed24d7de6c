//! Moving a layer of a version 1 session into today's layout.
//!
//! Its keys were not protected. They decode just as they did under a balance of 1 and corrections of zero,
//! so only their places change. Pages that it opens later get directions, and the balance stays.

use crate::protection::write_balance;
use crate::{Layout, Precision};

/// Words of the keys' corrections, which lie right after the scales.
fn correction_words(layout: &Layout) -> usize {
    if layout.format().protects_keys() { layout.page_tokens() / 2 } else { 0 }
}

/// Words that a block had, and that it had before its padding.
fn block_words(layout: &Layout) -> [usize; 2] {
    let values = layout.values();
    let used = values.header_start + values.header_words()
        - correction_words(layout)
        - layout.direction_words();
    [used.next_multiple_of(32), used]
}

/// Those of the tensors of pages and of exact tokens.
pub(super) fn shapes(layout: &Layout, pages: usize) -> [Vec<usize>; 2] {
    [
        vec![pages, layout.kv_heads(), block_words(layout)[0]],
        vec![layout.kv_heads(), layout.format().exact_slots(), layout.sample_start()],
    ]
}

pub(super) fn pages(layout: &Layout, old: &[u32]) -> Vec<u32> {
    let ([old_words, used], corrections) = (block_words(layout), correction_words(layout));
    let scales_end =
        layout.keys().second.filter(|_| corrections > 0).map_or(0, |field| field.first / 2);
    let offset_end = layout.direction_start() - corrections;
    let block = |old: &[u32]| {
        let parts = [
            &old[..scales_end],
            &vec![0; corrections],
            &old[scales_end..offset_end],
            &vec![0; layout.direction_words()],
            &old[offset_end..used],
        ];
        let mut block = parts.concat();
        block.resize(layout.block_words(), 0);
        block
    };
    old.chunks_exact(old_words).flat_map(block).collect()
}

pub(super) fn exact(layout: &Layout, precision: Precision, old: &[u8]) -> Vec<u8> {
    let (format, old) = (layout.format(), precision.from_bytes(old));
    let row = |old: &[f32]| {
        let mut row = vec![0.0; layout.exact_elements_per_head()];
        for (to, from) in
            row.chunks_mut(layout.slot_elements()).zip(old.chunks(layout.sample_start()))
        {
            to[..from.len()].copy_from_slice(from);
        }
        // If it has coded nothing yet, this anchor says that its balance is still to be taken.
        write_balance(
            &mut row[layout.balance_start()..],
            layout.keys().dim,
            None,
            format.sink_tokens(),
        );
        row
    };
    let rows = old.chunks_exact(format.exact_slots() * layout.sample_start());
    precision.to_bytes(&rows.flat_map(row).collect::<Vec<_>>())
}
