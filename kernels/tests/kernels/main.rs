//! Tests of the kernels, on every GPU or software adapter that the machine has.

mod conformance;
mod fixture;
mod launches;
mod search;
mod steps;

use std::process::ExitCode;
use turboquant_kernels::check_amd_architecture;
use turboquant_testkit::{Outcome, Suite, register};

fn main() -> ExitCode {
    let mut suite = Suite::default();
    conformance::register(&mut suite);
    launches::register(&mut suite);
    steps::register(&mut suite);
    search::register(&mut suite);
    register!(suite.test: an_unknown_amd_card_gets_a_message);
    suite.run()
}

fn an_unknown_amd_card_gets_a_message() -> Outcome {
    check_amd_architecture("gfx942:sramecc+:xnack-")?;
    for (name, advice) in [("gfx950:xnack-", "--gfx950"), ("gfx906", "gfx906; try `--device wgpu`")]
    {
        assert!(check_amd_architecture(name).unwrap_err().to_string().contains(advice));
    }
    Ok(())
}
