//! Times one cell under several plans: the tool for work on the kernels. It does not link burn.

use clap::Parser;
use turboquant_autotune::Plan;
use turboquant_autotune::trial::{Batch, Cell, Data, GpuFixture, TrialError, Work};
use turboquant_core::Format;
use turboquant_kernels::vary;
use turboquant_kernels::{Gpu, Routine};
use turboquant_runtime::plans::Heads;
use turboquant_runtime::plans::{Planner, text};

/// Checks and times one call. Each plan option takes a list, and defaults to the library's choice.
#[derive(Parser)]
struct Arguments {
    /// wgpu, cuda or hip, with an optional :N
    #[arg(long, default_value = "cuda")]
    device: String,
    /// decode, step, tree, store, prefill, prompt or mixed
    #[arg(long, default_value = "decode")]
    work: Work,
    /// The context of each sequence
    #[arg(long, default_value = "32x8K")]
    batch: Batch,
    /// Queries per sequence and head
    #[arg(long)]
    queries: Option<usize>,
    #[arg(long, default_value = "32/8x128")]
    heads: Heads,
    #[arg(long, default_value = "k4v4")]
    format: Format,
    /// random, peaked, or a file
    #[arg(long, default_value = "random")]
    data: Data,
    /// Skip values whose weights are under 1e-6
    #[arg(long)]
    sparse_values: bool,
    /// portable, register-mma, latent-mma, staged-mma or warpgroup-mma
    #[arg(long, value_parser = text::variant::<Routine>)]
    routine: Option<Routine>,
    #[arg(long, value_delimiter = ',')]
    rows: Vec<usize>,
    #[arg(long, value_delimiter = ',')]
    units: Vec<usize>,
    #[arg(long, value_delimiter = ',')]
    tile: Vec<usize>,
    #[arg(long, value_delimiter = ',')]
    copies: Vec<usize>,
    #[arg(long, value_delimiter = ',')]
    vector: Vec<usize>,
    /// For a store, cubes for each compute unit
    #[arg(long, value_delimiter = ',')]
    splits: Vec<usize>,
    /// Time a plan even if it is wrong
    #[arg(long, hide = true)]
    unchecked: bool,
    /// Once all are checked, print `ready` and wait for a line: many sweeps can then compile at once, and be timed in turn
    #[arg(long)]
    wait: bool,
}

impl Arguments {
    fn cell(&self) -> Cell {
        let mut cell = Cell::new(self.work, self.batch.clone());
        (cell.queries, cell.heads, cell.format) =
            (self.queries.unwrap_or(cell.queries), self.heads, self.format);
        (cell.data, cell.sparse_values) = (self.data.clone(), self.sparse_values);
        cell
    }

    fn plans(&self, default: Plan) -> Vec<Plan> {
        match default {
            Plan::Store(plan) => {
                let mut plans = vec![plan];
                vary(&mut plans, &self.units, |plan, units| plan.units = units);
                vary(&mut plans, &self.vector, |plan, words| plan.vector_words = words);
                vary(&mut plans, &self.splits, |plan, cubes| plan.cubes_per_compute_unit = cubes);
                plans.into_iter().map(Plan::Store).collect()
            }
            Plan::Attention(plan) => {
                let mut plans = vec![plan];
                vary(&mut plans, &self.rows, |plan, rows| plan.rows = rows);
                vary(&mut plans, &self.units, |plan, units| plan.units = units);
                vary(&mut plans, &self.tile, |plan, tokens| plan.tile_tokens = tokens);
                vary(&mut plans, &self.copies, |plan, copies| plan.table_copies = copies);
                vary(&mut plans, &self.vector, |plan, words| plan.vector_words = words);
                vary(&mut plans, &self.splits, |plan, splits| plan.splits = splits);
                plans.into_iter().map(Plan::Attention).collect()
            }
            other => vec![other],
        }
    }
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let gpu = Gpu::named(&arguments.device)?;
    let mut fixture = GpuFixture::new(&gpu.device.client(), &arguments.cell())?;
    println!("{} on {}", arguments.cell(), gpu.name);
    let default = match arguments.routine {
        Some(routine) => fixture.plan_of(routine)?,
        None => fixture.planned(&Planner::new(fixture.kernels(), None))?.plan,
    };
    let mut checked = Vec::new();
    for plan in arguments.plans(default) {
        let error = match fixture.check(plan) {
            Err(TrialError::Unsupported(refusal)) => {
                println!("  skipped: {refusal}");
                continue;
            }
            Err(_) if arguments.unchecked => Some(f64::NAN),
            checked => checked?,
        };
        checked.push((plan, error));
    }
    if arguments.wait {
        println!("ready");
        std::io::stdin().read_line(&mut String::new())?;
    }
    for (plan, error) in checked {
        let error = error.map_or(String::new(), |error| format!(", error {error:.0e}"));
        let timing = fixture.time(plan)?;
        println!(
            "  {:8.1} us  (spread {:.1}{error})  {plan}",
            timing.median_us,
            timing.spread_us()
        );
    }
    Ok(())
}
