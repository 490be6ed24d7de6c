//! Bars of each cell's speed, as a multiple of the fastest dense peer's.

use super::tables::leading_rows;
use crate::{Library, Results, Row};

const WIDTH: f64 = 720.0;
const LEFT: f64 = 130.0;
const RIGHT: f64 = 60.0;
const LINE: f64 = 18.0;
const GAP: f64 = 10.0;
/// Told apart with any colour vision.
const COLOURS: [&str; 5] = ["#0072b2", "#56b4e9", "#009e73", "#cc79a7", "#d55e00"];
const PEER_COLOURS: [&str; 2] = ["#777777", "#e69f00"];

struct Series {
    name: String,
    colour: &'static str,
    /// For each cell.
    speeds: Vec<Option<f64>>,
}

fn series(devices: &[Results], cells: &[&Row]) -> Vec<Series> {
    let ours =
        devices.iter().filter(|results| results.machine.is_cpu() == devices[0].machine.is_cpu());
    let ours = ours.zip(COLOURS.into_iter().cycle()).map(|(results, colour)| {
        let speed =
            |cell: &&Row| results.rows.iter().find(|row| row.label() == cell.label())?.speed_up();
        Series {
            name: format!("turboquant on {}", results.machine.label()),
            colour,
            speeds: cells.iter().map(speed).collect(),
        }
    });
    let peer = |name: &str, colour, is_meant: fn(Library) -> bool| {
        let speed = |row: &&Row| {
            Some(row.baseline_us()? / row.fastest_peer_us(|peer| is_meant(peer.library))?)
        };
        Series { name: name.into(), colour, speeds: cells.iter().map(speed).collect() }
    };
    let peers = [
        peer("The fastest kernel on an FP8 cache", PEER_COLOURS[0], Library::is_fp8),
        peer("vLLM's TurboQuant kernels", PEER_COLOURS[1], |library| library == Library::Vllm),
    ];
    ours.chain(peers).filter(|series| series.speeds.iter().any(Option::is_some)).collect()
}

fn text(x: f64, y: f64, anchor: &str, content: &str) -> String {
    let content = super::escape::xml(content);
    format!(
        r#"<text x="{x:.0}" y="{:.0}" text-anchor="{anchor}">{content}</text>"#,
        y + 0.72 * LINE
    )
}

fn bar(y: f64, width: f64, colour: &str) -> String {
    format!(
        r#"<rect x="{LEFT}" y="{:.0}" width="{width:.1}" height="{}" fill="{colour}"/>"#,
        y + 1.0,
        LINE - 2.0
    )
}

pub(super) fn render(devices: &[Results]) -> String {
    let cells: Vec<&Row> = leading_rows(devices).collect();
    let series = series(devices, &cells);
    let fastest = series
        .iter()
        .flat_map(|series| series.speeds.iter().flatten().copied())
        .fold(1.0, f64::max);
    let unit = (WIDTH - LEFT - RIGHT) / fastest;

    let mut shapes = vec![text(
        LEFT,
        GAP,
        "start",
        "Speed, as a multiple of the fastest attention on a dense cache (dashed)",
    )];
    let mut y = 2.0 * GAP + LINE;
    for Series { name, colour, .. } in &series {
        shapes.extend([bar(y, LINE, colour), text(LEFT + LINE + 6.0, y, "start", name)]);
        y += LINE;
    }
    let top = y + GAP;
    for (index, cell) in cells.iter().enumerate() {
        y += GAP;
        shapes.push(text(LEFT - 8.0, y, "end", &cell.label()));
        for Series { colour, speeds, .. } in &series {
            if let Some(speed) = speeds[index] {
                shapes.extend([
                    bar(y, speed * unit, colour),
                    text(LEFT + speed * unit + 6.0, y, "start", &format!("{speed:.2}×")),
                ]);
            }
            y += LINE;
        }
    }
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13" fill="#222">
<rect width="100%" height="100%" fill="#fff"/>
<path d="M{even:.1} {top}V{y}" stroke="#999" stroke-dasharray="4 3"/>
{shapes}
</svg>
"##,
        height = y + GAP,
        even = LEFT + unit,
        shapes = shapes.join("\n"),
    )
}
