//! `turboquant tune --check`.

use super::Arguments;
use super::comparison::{Comparison, Row};
use super::progress::Progress;
use crate::output::{Output, note};
use std::path::Path;
use std::time::Instant;
use turboquant_autotune::trial::TrialError;
use turboquant_autotune::{Checker, Search};
use turboquant_kernels::Gpu;

pub fn run(
    arguments: &Arguments,
    file: Option<&Path>,
    gpu: &Gpu,
    output: Output,
) -> anyhow::Result<()> {
    let checker = Checker::new(&gpu.device.client(), file)?;
    let keys = if arguments.names_shapes() { arguments.keys(gpu)? } else { checker.keys() };
    note(format_args!("checking {} on {}", checker.source(), gpu.name));
    let (mut progress, mut rows, start) = (Progress::new(keys.len()), Vec::new(), Instant::now());
    let mut refused = 0;
    for key in keys {
        if !rows.is_empty() && arguments.budget.is_some_and(|budget| start.elapsed() > budget) {
            progress.finish(key, "out of time");
            continue;
        }
        progress.start(key);
        let said = match checker.check(key, arguments.exhaustive.then_some(Search::Exhaustive)) {
            Ok(checked) => {
                progress.report_faults(key, &checked.faults);
                rows.push_mut(Row::checked(key, &checked)).summary()
            }
            Err(error @ TrialError::Wrong(_)) => {
                progress.report_wrong(key, &error);
                "wrong".into()
            }
            Err(error) => {
                refused += 1;
                format!("cannot run: {error}")
            }
        };
        progress.finish(key, &said);
    }
    progress.conclude(Comparison(rows), output)?;
    anyhow::ensure!(refused == 0, "{refused} of the plans could not run");
    Ok(())
}
