//! Times one cell under several plans: the tool for work on the kernels. It does not link burn.

use clap::Parser;
use turboquant_autotune::trial::{Batch, Cell, Data, GpuFixture, Heads, TrialError, Work};
use turboquant_autotune::{Plan, Planner, text};
use turboquant_core::Format;
use turboquant_kernels::{AttentionPlan, Gpu, Routine};

/// Checks and times one call. Each plan option takes a list, and defaults to the library's choice.
#[derive(Parser)]
struct Arguments {
    /// wgpu, cuda or hip, with an optional :N
    #[arg(long, default_value = "cuda")]
    device: String,
    /// decode, step, store or prefill
    #[arg(long, default_value = "decode")]
    work: Work,
    /// The context of each sequence
    #[arg(long, default_value = "32x8K")]
    batch: Batch,
    /// Queries per sequence and head
    #[arg(long, default_value_t = 1)]
    queries: usize,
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
    /// portable, register-mma or staged-mma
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
}

/// Each of `plans` with each of `choices`, or as it is if there are none.
fn vary<P: Copy>(plans: Vec<P>, choices: &[usize], field: fn(&mut P) -> &mut usize) -> Vec<P> {
    if choices.is_empty() {
        return plans;
    }
    let with = |mut plan, choice| {
        *field(&mut plan) = choice;
        plan
    };
    plans
        .into_iter()
        .flat_map(|plan| choices.iter().map(move |&choice| with(plan, choice)))
        .collect()
}

impl Arguments {
    fn cell(&self) -> Cell {
        let mut cell = Cell::new(self.work, self.batch.clone());
        (cell.queries, cell.heads, cell.format) = (self.queries, self.heads, self.format);
        (cell.data, cell.sparse_values) = (self.data.clone(), self.sparse_values);
        cell
    }

    fn plans(&self, default: Plan) -> Vec<Plan> {
        match default {
            Plan::Store(plan) => {
                let plans = vary(vec![plan], &self.units, |plan| &mut plan.units);
                let plans = vary(plans, &self.vector, |plan| &mut plan.vector_words);
                let plans = vary(plans, &self.splits, |plan| &mut plan.cubes_per_compute_unit);
                plans.into_iter().map(Plan::Store).collect()
            }
            Plan::Attention(plan) => {
                let mut plans: Vec<AttentionPlan> =
                    vary(vec![plan], &self.rows, |plan| &mut plan.rows);
                plans = vary(plans, &self.units, |plan| &mut plan.units);
                plans = vary(plans, &self.tile, |plan| &mut plan.tile_tokens);
                plans = vary(plans, &self.copies, |plan| &mut plan.table_copies);
                plans = vary(plans, &self.vector, |plan| &mut plan.vector_words);
                plans = vary(plans, &self.splits, |plan| &mut plan.splits);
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
    for plan in arguments.plans(default) {
        let error = match fixture.check(plan) {
            Err(TrialError::Unsupported(refusal)) => {
                println!("  skipped: {refusal}");
                continue;
            }
            Err(_) if arguments.unchecked => Some(f64::NAN),
            checked => checked?,
        };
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
