//! The report's Markdown.

use super::escape::markdown;
use crate::results::{Outcome, Peer};
use crate::{Library, Results, Row};
use turboquant_autotune::trial::Work;

const NOTHING: &str = "–";
/// llama.cpp's `q8_0` has a 16-bit scale for every 32 bytes.
const Q8_0_BYTES: f64 = 34.0 / 32.0;

struct Vendor {
    name: &'static str,
    /// What a result file that it lacks is made with.
    command: &'static str,
}

const VENDORS: [Vendor; 3] = [
    Vendor {
        name: "NVIDIA",
        command: "cargo xtask run --features cuda -- bench --out benches/results/nvidia.json",
    },
    Vendor {
        name: "AMD",
        command: "cargo xtask run --features hip -- bench --out benches/results/amd.json",
    },
    Vendor {
        name: "Apple",
        command: "cargo xtask run --features autotune -- bench --out benches/results/apple.json",
    },
];

fn unmeasured(devices: &[Results]) -> impl Iterator<Item = &'static Vendor> {
    VENDORS
        .iter()
        .filter(|vendor| !gpus(devices).any(|results| results.machine.device.contains(vendor.name)))
}

fn gpus(devices: &[Results]) -> impl Iterator<Item = &Results> {
    devices.iter().filter(|results| !results.machine.is_cpu())
}

/// Nothing, if there are no rows.
pub(super) fn table(
    header: &[impl AsRef<str>],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let line = |cells: Vec<&str>| format!("| {} |\n", cells.join(" | "));
    let body: String =
        rows.into_iter().map(|row| line(row.iter().map(String::as_str).collect())).collect();
    if body.is_empty() {
        return body;
    }
    line(header.iter().map(AsRef::as_ref).collect()) + &"|-".repeat(header.len()) + "|\n" + &body
}

pub(super) fn or_nothing(value: Option<f64>, show: impl Fn(f64) -> String) -> String {
    value.map_or(NOTHING.into(), show)
}

fn microseconds(time: f64) -> String {
    format!("{time:.*}", usize::from(time < 1000.0))
}

pub(super) fn with_spread(outcome: &Outcome) -> String {
    match outcome {
        Outcome::Measured(timing) => format!(
            "{} ± {}",
            microseconds(timing.median_us),
            microseconds(timing.spread_us() / 2.0)
        ),
        Outcome::Skipped(_) => "skipped".into(),
        Outcome::Wrong(_) => "**wrong**".into(),
    }
}

pub(super) fn times_as_fast(ratio: f64) -> String {
    format!("{ratio:.2}×")
}

/// The first group of the first device.
pub(super) fn leading_rows(devices: &[Results]) -> impl Iterator<Item = &Row> {
    let rows = devices.first().map_or(&[][..], |results| &results.rows);
    rows.iter().take_while(|row| row.group == rows[0].group)
}

pub(super) fn headline(devices: &[Results]) -> String {
    let has_fp8 = leading_rows(devices).any(|row| row.fp8_us().is_some());
    let row = |row: &Row| {
        let mut cells =
            vec![markdown(&row.label()), or_nothing(row.time.median_us(), microseconds)];
        for peer in [row.baseline_us()].into_iter().chain(has_fp8.then(|| row.fp8_us())) {
            let speed_up = peer.zip(row.time.median_us()).map(|(peer, ours)| peer / ours);
            cells.extend([or_nothing(peer, microseconds), or_nothing(speed_up, times_as_fast)]);
        }
        cells
    };
    let device =
        devices.first().map(|results| markdown(&results.machine.label())).unwrap_or_default();
    let mut header = vec![&*device, "turboquant, µs", "Fastest dense peer, µs", "Speed-up"];
    header.extend(["Fastest FP8 peer, µs", "Speed-up"].into_iter().filter(|_| has_fp8));
    table(&header, leading_rows(devices).map(row))
}

pub(super) fn devices(devices: &[Results]) -> String {
    let measured = devices.iter().map(|Results { machine, peer_versions, .. }| {
        let peers: Vec<String> =
            peer_versions.iter().map(|(library, version)| format!("{library} {version}")).collect();
        vec![
            markdown(&machine.label()),
            markdown(machine.driver.as_deref().unwrap_or(NOTHING)),
            markdown(&machine.commit),
            markdown(&machine.dtype),
            format!("{:.0} GB/s", machine.read_bandwidth_gb_s),
            if peers.is_empty() { NOTHING.into() } else { markdown(&peers.join(", ")) },
        ]
    });
    let missing = unmeasured(devices)
        .map(|vendor| vec![format!("{} GPUs", vendor.name), format!("`{}`", vendor.command)]);
    let tables = [
        table(&["Device", "Driver", "Commit", "Tensors", "Read bandwidth", "Peers"], measured),
        table(&["Not measured", "The command that fills its column"], missing),
    ];
    joined(tables)
}

pub(super) fn joined(tables: impl IntoIterator<Item = String>) -> String {
    tables.into_iter().filter(|table| !table.is_empty()).collect::<Vec<_>>().join("\n")
}

/// A table for the GPUs and one for the CPUs, with a column for each device.
pub(super) fn times(devices: &[Results]) -> String {
    let (cpus, gpus) = devices.iter().partition::<Vec<_>, _>(|results| results.machine.is_cpu());
    joined([times_on(&gpus, &unmeasured(devices).collect::<Vec<_>>()), times_on(&cpus, &[])])
}

fn times_on(devices: &[&Results], unmeasured: &[&Vendor]) -> String {
    let mut labels: Vec<String> = Vec::new();
    for label in devices.iter().flat_map(|results| &results.rows).map(Row::label) {
        if !labels.contains(&label) {
            labels.push(label);
        }
    }
    let time = |results: &Results, label: &str| {
        let Some(row) = results.rows.iter().find(|row| row.label() == label) else {
            return NOTHING.into();
        };
        // Where bytes are skipped, or arithmetic is the limit, the share says nothing.
        let is_read_once = !matches!(row.cell.work, Work::Prefill | Work::Prompt | Work::Mixed)
            && !row.cell.sparse_values;
        match row.time.median_us().filter(|_| is_read_once) {
            Some(time) => format!(
                "{} ({:.0}%)",
                with_spread(&row.time),
                row.bytes as f64 / time / results.machine.read_bandwidth_gb_s / 10.0
            ),
            None => with_spread(&row.time),
        }
    };
    let mut header = vec!["µs (share of read bandwidth)".to_owned()];
    header.extend(devices.iter().map(|results| markdown(&results.machine.label())));
    header.extend(unmeasured.iter().map(|vendor| vendor.name.to_owned()));
    let row = |label: &String| {
        let measured = devices.iter().map(|results| time(results, label));
        [markdown(label)]
            .into_iter()
            .chain(measured)
            .chain(unmeasured.iter().map(|_| "not measured".into()))
            .collect()
    };
    table(&header, labels.iter().map(row))
}

/// A table for each device.
pub(super) fn peers(devices: &[Results]) -> String {
    joined(devices.iter().map(peers_on))
}

fn peers_on(results: &Results) -> String {
    let counts = |peer: &Peer| !peer.library.runs_ours() && peer.time.median_us().is_some();
    let rows = results.rows.iter().filter(|row| row.peers.iter().any(counts));
    let measured = rows.clone().flat_map(|row| &row.peers).filter(|peer| counts(peer));
    let kernels: std::collections::BTreeSet<(Library, &str)> =
        measured.map(|peer| (peer.library, &*peer.kernel)).collect();

    let mut header =
        vec![format!("{}, µs", markdown(&results.machine.label())), "Our speed-up".into()];
    header.extend(kernels.iter().map(|(library, kernel)| markdown(&format!("{library} {kernel}"))));
    header.push("Bytes alone: FP8, `q8_0`".into());
    let line = |row: &Row| {
        let time = |&(library, kernel): &(Library, &str)| {
            let peer =
                row.peers.iter().find(|peer| peer.library == library && peer.kernel == kernel);
            peer.map_or(NOTHING.into(), |peer| with_spread(&peer.time))
        };
        let heads = row.cell.heads;
        let values =
            heads.kv * (heads.dim + heads.value_dim()) * row.cell.lengths_after().sum::<usize>();
        let fp8 = (row.cell.work == Work::Decode)
            .then(|| values as f64 / results.machine.read_bandwidth_gb_s / 1e3);
        let mut cells = vec![markdown(&row.label()), or_nothing(row.speed_up(), times_as_fast)];
        // Rows that differ only in our own format or routine have one measurement of each peer.
        let shares_peers = |earlier: &&Row| {
            let is_same = |peer: &Peer, other: &Peer| {
                peer.kernel == other.kernel && peer.time.median_us() == other.time.median_us()
            };
            row.peers
                .iter()
                .filter(|peer| counts(peer))
                .all(|peer| earlier.peers.iter().any(|other| is_same(peer, other)))
        };
        if let Some(first) =
            rows.clone().find(shares_peers).filter(|&first| !std::ptr::eq(first, row))
        {
            cells.push(format!("as for {}", markdown(&first.label())));
            cells.resize(header.len(), String::new());
            return cells;
        }
        cells.extend(kernels.iter().map(time));
        cells.push(or_nothing(fp8, |fp8| {
            format!("{}, {}", microseconds(fp8), microseconds(fp8 * Q8_0_BYTES))
        }));
        cells
    };
    table(&header, rows.clone().map(line))
}

pub(super) fn model(devices: &[Results]) -> String {
    let table_of = |results: &Results, row: &Row| {
        let model = row.model.as_ref()?;
        let ours = model.quantized.median_us()?;
        let gap =
            row.baseline_us().zip(row.time.median_us()).map(|(dense, quantized)| dense - quantized);
        let steps = [
            ("turboquant, measured", Some(ours)),
            (
                "the same, with the fastest dense attention's time in place of ours",
                gap.map(|gap| ours + model.size.layers as f64 * gap),
            ),
            ("burn's dense cache, measured", model.dense.median_us()),
            (
                "turboquant through a pool, with ragged lengths, by the wall clock",
                model.pooled.as_ref().and_then(Outcome::median_us),
            ),
        ];
        let aged = model.aged.iter().flat_map(|aged| {
            let format = markdown(&aged.format);
            [
                (format!("{format}, measured"), &aged.quantized),
                (format!("{format} through a pool"), &aged.pooled),
            ]
        });
        let steps = steps.map(|(name, step)| (name.to_owned(), step));
        let steps = steps.into_iter().chain(aged.map(|(name, step)| (name, step.median_us())));
        let line = |(name, step): (String, Option<f64>)| {
            vec![
                name,
                or_nothing(step, |step| format!("{:.2}", step / 1e3)),
                or_nothing(step, |step| {
                    format!("{:.0}", row.cell.batch.sequences() as f64 * 1e6 / step)
                }),
                or_nothing(step, |step| times_as_fast(step / ours)),
            ]
        };
        let title = format!(
            "{} layers, {}, on {}",
            model.size.layers,
            markdown(&row.label()),
            markdown(&results.machine.label())
        );
        Some(table(&[&title, "Step, ms", "Tokens per second", "Our speed-up"], steps.map(line)))
    };
    joined(
        devices
            .iter()
            .flat_map(|results| results.rows.iter().filter_map(move |row| table_of(results, row))),
    )
}
