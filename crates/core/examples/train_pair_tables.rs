//! Trains the pair tables, and prints `src/codebook/frozen.rs`.
//!
//! The tables are part of the stored format, so they are frozen: this shows where they came from.
//! It runs Lloyd's algorithm on the 2-D standard normal from many seeded starts. A table is
//! symmetric in both signs, so only the first quadrant is trained. Points may sit on an axis, which
//! the small tables need to come near the best unconstrained ones.

use half::bf16;
use rayon::prelude::*;
use turboquant_core::{PairWidth, SplitMix64};

const STARTS: u64 = 400;
const FINALISTS: usize = 8;
/// The normal has under 1e-6 of its mass beyond this.
const EXTENT: f64 = 5.0;

type Point = [f64; 2];

struct Trained {
    error: f64,
    quadrant: Vec<Point>,
}

/// Lloyd steps over a `cells` × `cells` quadrature of the quadrant.
fn refine(mut quadrant: Vec<Point>, cells: usize, steps: usize) -> Trained {
    let centre = |cell: usize| (cell as f64 + 0.5) * EXTENT / cells as f64;
    let samples: Vec<(Point, f64)> = (0..cells * cells)
        .map(|cell| [centre(cell % cells), centre(cell / cells)])
        .filter(|[x, y]| x.hypot(*y) < EXTENT)
        .map(|[x, y]| ([x, y], (-(x * x + y * y) / 2.0).exp()))
        .collect();
    let total_mass: f64 = samples.iter().map(|(_, mass)| mass).sum();
    let mut error = 0.0;
    for _ in 0..steps {
        let mut moments = vec![([0.0; 2], 0.0); quadrant.len()];
        error = 0.0;
        for &([x, y], mass) in &samples {
            let (mut nearest, mut distance) = (0, f64::MAX);
            for (index, point) in quadrant.iter().enumerate() {
                let candidate = (point[0] - x).powi(2) + (point[1] - y).powi(2);
                if candidate < distance {
                    (nearest, distance) = (index, candidate);
                }
            }
            let (moment, cell_mass) = &mut moments[nearest];
            *moment = [moment[0] + mass * x, moment[1] + mass * y];
            *cell_mass += mass;
            error += mass * distance / (2.0 * total_mass);
        }
        for (point, (moment, mass)) in quadrant.iter_mut().zip(moments) {
            for axis in 0..2 {
                // A point on an axis shares its cell with its mirror image, and so stays there.
                if point[axis] != 0.0 && mass > 0.0 {
                    point[axis] = moment[axis] / mass;
                }
            }
        }
    }
    Trained { error, quadrant }
}

/// A point inside the quadrant stands for four of the table's, and one on an axis for two.
fn random_start(points: usize, random: &mut SplitMix64) -> Vec<Point> {
    let on_axes = 2 * (random.next_u64() % (points.isqrt() as u64 / 2 + 1)) as usize;
    let on_x_axis = (on_axes / 2 + (random.next_u64() % 2) as usize).min(on_axes);
    // The best density of points is the square root of the source's: a normal of variance 2.
    let mut draw = || (random.normal().abs() * 2f64.sqrt()).min(3.5);
    (0..on_axes + (points - 2 * on_axes) / 4)
        .map(|index| match index {
            index if index < on_x_axis => [draw(), 0.0],
            index if index < on_axes => [0.0, draw()],
            _ => [draw(), draw()],
        })
        .collect()
}

fn train(width: PairWidth) -> Trained {
    let points = 1 << width.code_bits();
    let mut starts: Vec<Trained> = (0..STARTS)
        .into_par_iter()
        .map(|start| SplitMix64::new(points as u64 * STARTS + start))
        .map(|mut random| refine(random_start(points, &mut random), 100, 150))
        .collect();
    starts.sort_by(|a, b| a.error.total_cmp(&b.error));
    starts.truncate(FINALISTS);
    let finalists = starts.into_par_iter().map(|start| refine(start.quadrant, 400, 300));
    finalists.min_by(|a, b| a.error.total_cmp(&b.error)).expect("there are finalists")
}

/// Every mirror image of every point, as two bf16 with x in the low half.
fn table_words(mut quadrant: Vec<Point>) -> Vec<u32> {
    quadrant.sort_by(|a, b| a[0].hypot(a[1]).total_cmp(&b[0].hypot(b[1])));
    let images = |value: f64| {
        let bits = u32::from(bf16::from_f64(value).to_bits());
        if bits == 0 { vec![0] } else { vec![bits, bits | 0x8000] }
    };
    let mut words = Vec::new();
    for [x, y] in quadrant {
        for high in images(y) {
            words.extend(images(x).into_iter().map(|low| high << 16 | low));
        }
    }
    words
}

fn main() {
    println!("//! The pair tables, as `examples/train_pair_tables.rs` printed them. Stored caches");
    println!("//! depend on every word: never change one.");
    for width in PairWidth::ALL {
        let Trained { error, quadrant } = train(width);
        let words = table_words(quadrant);
        println!("\n/// Mean squared error per coordinate on the standard normal: {error:.5}.");
        println!("#[rustfmt::skip]");
        println!("pub(super) const POINTS_{0}: [u32; {0}] = [", words.len());
        for line in words.chunks(8) {
            let line: Vec<String> = line.iter().map(|word| format!("{word:#010x},")).collect();
            println!("    {}", line.join(" "));
        }
        println!("];");
    }
}
