//! Caches on workers, which are this same program in other processes.

#[cfg(feature = "remote")]
mod cases;
#[cfg(feature = "remote")]
mod worker;

use std::process::ExitCode;
use turboquant_testkit::Suite;

#[cfg(feature = "remote")]
fn main() -> ExitCode {
    worker::serve_if_asked();
    let mut suite = Suite::default();
    cases::register(&mut suite);
    suite.run()
}

#[cfg(not(feature = "remote"))]
fn main() -> ExitCode {
    let mut suite = Suite::without_gpus();
    suite.ignore("remote", "it needs `--features remote`");
    suite.run()
}
