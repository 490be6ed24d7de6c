//! Every conformance case, on every routine.

use turboquant_kernels::Routine;
use turboquant_testkit::Suite;
use turboquant_verify::{Case, GpuSubject};

/// Run again as on a device with WebGPU's least limit on buffers.
const WITH_LEAST_BINDINGS: [&str; 3] =
    ["mixed/packed", "length/chunks_around_the_ring", "number/outliers"];

pub fn register(suite: &mut Suite) {
    if suite.gpus().is_empty() {
        for case in Case::all() {
            suite.ignore(format!("gpu::{}", case.name()), "no GPU or software adapter was found");
        }
    }
    for name in WITH_LEAST_BINDINGS {
        suite.on_each_gpu(&format!("least_bindings::{name}"), move |gpu| {
            let mut subject = GpuSubject::new(gpu.device.client(), Routine::Portable);
            subject.has_least_bindings = true;
            Case::named(name)?.run(&subject).map(drop)
        });
    }
    for gpu in suite.gpus() {
        for &routine in Routine::ALL {
            for check in GpuSubject::new(gpu.device.client(), routine).checks() {
                let name = format!("{}::{routine}::{}", gpu.label(), check.name());
                match check.lacks() {
                    Some(reason) => suite.ignore(name, reason),
                    None => suite.test(name.clone(), move || {
                        let error = check.run()?;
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
