//! The tables of the Python package.

use super::escape::markdown;
use super::tables::{joined, or_nothing, table, times_as_fast, with_spread};
use crate::results::Peer;
use crate::{Library, Results, Row};

pub(super) fn tables(devices: &[Results]) -> String {
    joined(devices.iter().flat_map(|results| {
        [decodes(results)].into_iter().chain(results.rows.iter().map(|row| generate(results, row)))
    }))
}

fn of(row: &Row, library: Library) -> impl Iterator<Item = &Peer> {
    row.peers.iter().filter(move |peer| peer.library == library)
}

fn decodes(results: &Results) -> String {
    let line = |row: &Row| {
        let torch = &of(row, Library::Package).next()?.time;
        Some(vec![markdown(&row.label()), with_spread(&row.time), with_spread(torch)])
    };
    let title = format!("{}, µs", markdown(&results.machine.label()));
    table(&[&title, "From Rust", "From PyTorch"], results.rows.iter().filter_map(line))
}

/// Both ratios are to the fastest cache that is not ours.
fn generate(results: &Results, row: &Row) -> String {
    let step = |peer: &Peer| peer.time.median_us();
    let dense =
        of(row, Library::Transformers).filter(|peer| !peer.kernel.starts_with("turboquant"));
    let baseline = dense.filter_map(|peer| Some((step(peer)?, peer.peak_bytes? as f64)));
    let baseline = baseline.min_by(|one, other| one.0.total_cmp(&other.0));
    let line = |peer: &Peer| {
        let (step, peak) = (step(peer), peer.peak_bytes.map(|bytes| bytes as f64));
        vec![
            markdown(&peer.kernel),
            or_nothing(step, |step| {
                format!("{:.0}", row.cell.batch.sequences() as f64 * 1e6 / step)
            }),
            or_nothing(baseline.zip(step).map(|(dense, own)| dense.0 / own), times_as_fast),
            or_nothing(peak, |bytes| format!("{:.1}", bytes / 1e9)),
            or_nothing(baseline.zip(peak).map(|(dense, own)| own / dense.1), times_as_fast),
        ]
    };
    let title =
        format!("`generate`, {}, on {}", row.cell.batch, markdown(&results.machine.label()));
    let header = [
        &title,
        "Tokens per second",
        "Against dense",
        "Peak GB beyond the weights",
        "Against dense",
    ];
    table(&header, of(row, Library::Transformers).map(line))
}
