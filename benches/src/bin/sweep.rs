//! Times one cell under several plans: the tool for work on the kernels. It does not link burn.

use clap::Parser;
use turboquant_benches::{Cell, GpuFixture, Plan, Timing};
use turboquant_kernels::{AttentionPlan, Gpu, KernelError, Routine};

/// Checks and times one call. Each plan option takes a list, and defaults to the library's choice.
#[derive(Parser)]
struct Arguments {
    /// wgpu, cuda or hip, with an optional :N
    #[arg(long, default_value = "cuda")]
    device: String,
    #[command(flatten)]
    cell: Cell,
    /// portable, register-mma or staged-mma
    #[arg(long, value_parser = routine)]
    routine: Option<Routine>,
    #[arg(long, value_delimiter = ',')]
    rows: Vec<usize>,
    #[arg(long, value_delimiter = ',')]
    units: Vec<usize>,
    #[arg(long, value_delimiter = ',')]
    tile: Vec<usize>,
    #[arg(long, value_delimiter = ',')]
    copies: Vec<usize>,
    /// For a store, cubes for each compute unit
    #[arg(long, value_delimiter = ',')]
    splits: Vec<usize>,
    /// Time a plan even if it is wrong
    #[arg(long, hide = true)]
    unchecked: bool,
}

fn routine(name: &str) -> Result<Routine, String> {
    let found = Routine::ALL.iter().find(|routine| routine.to_string() == name);
    found.copied().ok_or_else(|| format!("there is no routine `{name}`"))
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
    fn plans(&self, default: Plan) -> Vec<Plan> {
        match default {
            Plan::Store(plan) => {
                let plans = vary(vec![plan], &self.units, |plan| &mut plan.units);
                let plans = vary(plans, &self.splits, |plan| &mut plan.cubes_per_compute_unit);
                plans.into_iter().map(Plan::Store).collect()
            }
            Plan::Attention(plan) => {
                let mut plans: Vec<AttentionPlan> =
                    vary(vec![plan], &self.rows, |plan| &mut plan.rows);
                plans = vary(plans, &self.units, |plan| &mut plan.units);
                plans = vary(plans, &self.tile, |plan| &mut plan.tile_tokens);
                plans = vary(plans, &self.copies, |plan| &mut plan.table_copies);
                plans = vary(plans, &self.splits, |plan| &mut plan.splits);
                plans.into_iter().map(Plan::Attention).collect()
            }
        }
    }
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let gpu = Gpu::named(&arguments.device)?;
    let mut fixture = GpuFixture::new(&gpu.device.client(), &arguments.cell)?;
    println!("{} on {}", arguments.cell, gpu.name);
    for plan in arguments.plans(fixture.default_plan(arguments.routine)?) {
        let error = match fixture.check(plan) {
            Err(refusal) if refusal.is::<KernelError>() => {
                println!("  skipped: {refusal}");
                continue;
            }
            Err(_) if arguments.unchecked => Some(f64::NAN),
            checked => checked?,
        };
        let error = error.map_or(String::new(), |error| format!(", error {error:.0e}"));
        let timing = Timing::measure(fixture.sampler(plan)?)?;
        println!(
            "  {:8.1} us  (spread {:.1}{error})  {plan}",
            timing.median_us,
            timing.spread_us()
        );
    }
    Ok(())
}
