//! Every conformance case, on every routine.

use turboquant_autotune::default_plan_of;
use turboquant_core::verify::Case;
use turboquant_kernels::{KernelSubject, Routine};
use turboquant_testkit::Suite;

pub fn register(suite: &mut Suite) {
    if suite.gpus().is_empty() {
        for case in Case::all() {
            suite.ignore(format!("gpu::{}", case.name()), "no GPU or software adapter was found");
        }
    }
    for gpu in suite.gpus() {
        for &routine in Routine::ALL {
            let subject = KernelSubject::new(gpu.device.client(), routine, default_plan_of);
            for case in Case::all() {
                let name = format!("{}::{routine}::{}", gpu.label(), case.name());
                let subject = subject.clone();
                match subject.supports(&case.setup()) {
                    Err(reason) => suite.ignore(name, reason),
                    Ok(()) => suite.test(name.clone(), move || {
                        let error = case.run(&subject)?;
                        if std::env::var_os("TURBOQUANT_TEST_ERRORS").is_some() {
                            eprintln!("{name}: largest relative error {error:.1e}");
                        }
                        Ok(())
                    }),
                }
            }
        }
    }
}
