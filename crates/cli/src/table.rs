//! Columns of text for people.

use comfy_table::{CellAlignment, Table, presets};

/// The first column is flush left, and the rest flush right.
pub fn table(
    headings: impl IntoIterator<Item = impl ToString>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(headings).add_rows(rows);
    for column in table.column_iter_mut() {
        match column.index {
            0 => _ = column.set_padding((0, 0)),
            _ => column.set_padding((2, 0)).set_cell_alignment(CellAlignment::Right),
        }
    }
    table.trim_fmt()
}
