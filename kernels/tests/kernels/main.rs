//! Tests of the kernels, on every GPU or software adapter that the machine has.

mod conformance;
mod launches;
mod plane_widths;

use std::process::ExitCode;
use turboquant_testkit::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    conformance::register(&mut suite);
    launches::register(&mut suite);
    plane_widths::register(&mut suite);
    suite.run()
}
