//! Times one cell under several plans: the tool for work on the kernels. It does not link burn.

use clap::Parser;
use turboquant_autotune::{default_plan, default_plan_of};
use turboquant_benches::{Cell, Fixture, Heads, Work};
use turboquant_core::Format;
use turboquant_kernels::{AttentionPlan, Gpu, Routine};

/// Checks and times one call. Each plan option takes a list, and defaults to the library's choice.
#[derive(Parser)]
struct Arguments {
    /// wgpu, cuda or hip, with an optional :N
    #[arg(long, default_value = "cuda")]
    device: String,
    #[arg(long, value_enum, default_value = "decode")]
    work: Work,
    #[arg(long, default_value_t = 32)]
    batch: usize,
    #[arg(long, default_value_t = 8192)]
    context: usize,
    #[arg(long, default_value_t = 1)]
    queries: usize,
    #[arg(long, default_value = "32/8x128")]
    heads: Heads,
    #[arg(long, default_value = "k4v4")]
    format: Format,
    /// Use the portable routine even where there is a faster one
    #[arg(long)]
    portable: bool,
    #[arg(long, value_delimiter = ',')]
    rows: Vec<usize>,
    #[arg(long, value_delimiter = ',')]
    units: Vec<usize>,
    #[arg(long, value_delimiter = ',')]
    tile: Vec<usize>,
    #[arg(long, value_delimiter = ',')]
    copies: Vec<usize>,
    #[arg(long, value_delimiter = ',')]
    splits: Vec<usize>,
    /// Time a plan even if it is wrong
    #[arg(long, hide = true)]
    unchecked: bool,
}

/// Each of `plans` with each of `choices`, or as it is if there are none.
fn vary(
    plans: Vec<AttentionPlan>,
    choices: &[usize],
    field: fn(&mut AttentionPlan) -> &mut usize,
) -> Vec<AttentionPlan> {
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

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let Arguments { work, batch, context, queries, heads, format, .. } = arguments;
    let cell = Cell { work, batch, context, queries, heads, format };
    let gpu = Gpu::named(&arguments.device)?;
    let mut fixture = Fixture::new(&gpu.device.client(), cell)?;

    let mut plans = vec![if arguments.portable {
        default_plan_of(fixture.kernels(), Routine::Portable, cell.workload())?
    } else {
        default_plan(fixture.kernels(), cell.workload())?
    }];
    plans = vary(plans, &arguments.rows, |plan| &mut plan.rows);
    plans = vary(plans, &arguments.units, |plan| &mut plan.units);
    plans = vary(plans, &arguments.tile, |plan| &mut plan.tile_tokens);
    plans = vary(plans, &arguments.copies, |plan| &mut plan.table_copies);
    plans = vary(plans, &arguments.splits, |plan| &mut plan.splits);

    println!("{cell} on {}", gpu.name);
    for plan in plans {
        if let Err(refusal) = fixture.kernels().check_plan(plan) {
            println!("  skipped: {refusal}");
            continue;
        }
        let error = if arguments.unchecked { f64::NAN } else { fixture.check(plan)? };
        let timing = fixture.time(plan)?;
        println!(
            "  {:8.1} us  (spread {:.1}, error {error:.0e})  {plan}",
            timing.median_us,
            timing.high_us - timing.low_us
        );
    }
    Ok(())
}
