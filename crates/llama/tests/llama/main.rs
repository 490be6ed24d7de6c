//! Tests of the model. `tests/reference/make.py` made their expected values.

mod architectures;
mod checkpoints;
mod families;
mod generation;
mod pythia;
mod serving;
mod smollm2;
mod support;
mod tokenizer;

use std::process::ExitCode;
use turboquant_testkit::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    smollm2::register(&mut suite);
    pythia::register(&mut suite);
    architectures::register(&mut suite);
    checkpoints::register(&mut suite);
    families::register(&mut suite);
    tokenizer::register(&mut suite);
    generation::register(&mut suite);
    serving::register(&mut suite);
    suite.run()
}
