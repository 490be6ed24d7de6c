//! Every conformance case, on every routine.

use turboquant_autotune::default_plan_of;
use turboquant_core::verify::Case;
use turboquant_kernels::{KernelSubject, Routine};
use turboquant_testkit::Suite;

/// Run again as on a device with WebGPU's least limit on buffers.
const WITH_LEAST_BINDINGS: [&str; 2] = ["length/chunks_around_the_ring", "number/outliers"];

pub fn register(suite: &mut Suite) {
    if suite.gpus().is_empty() {
        for case in Case::all() {
            suite.ignore(format!("gpu::{}", case.name()), "no GPU or software adapter was found");
        }
    }
    for name in WITH_LEAST_BINDINGS {
        suite.on_each_gpu(&format!("least_bindings::{name}"), move |gpu| {
            let mut subject =
                KernelSubject::new(gpu.device.client(), Routine::Portable, default_plan_of);
            subject.has_least_bindings = true;
            let case = Case::all().into_iter().find(|case| case.name() == name);
            case.ok_or("there is no such case")?.run(&subject).map(drop)
        });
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
