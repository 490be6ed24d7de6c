//! A test harness that finds the machine's GPUs when it runs.
//!
//! Rust's own decides what is ignored when it compiles, so a test with no device to run on could
//! only pass. Here it is reported as ignored, and where a device is required that is a failure.

use libtest_mimic::{Arguments, Trial};
use std::env;
use std::process::ExitCode;
use std::sync::{PoisonError, RwLock};
use turboquant_kernels::Gpu;

/// What a test returns. It may also panic.
pub type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

/// While CUDA records a graph, any other thread's wait for the device fails and spoils the recording.
static DEVICES: RwLock<()> = RwLock::new(());

/// The tests of one binary.
pub struct Suite {
    gpus: Vec<Gpu>,
    wants_gpus: bool,
    is_exclusive: bool,
    trials: Vec<Trial>,
}

impl Default for Suite {
    /// Opens every GPU, or only the one that `TURBOQUANT_TEST_DEVICE` names.
    fn default() -> Self {
        let gpus = match env::var("TURBOQUANT_TEST_DEVICE") {
            Ok(name) => vec![
                Gpu::named(&name).unwrap_or_else(|error| panic!("TURBOQUANT_TEST_DEVICE: {error}")),
            ],
            Err(_) => Gpu::all().collect(),
        };
        Self { gpus, wants_gpus: true, is_exclusive: false, trials: Vec::new() }
    }
}

impl Suite {
    /// One whose tests need no device.
    pub fn without_gpus() -> Self {
        Self { gpus: Vec::new(), wants_gpus: false, is_exclusive: false, trials: Vec::new() }
    }

    /// The GPUs under test.
    pub fn gpus(&self) -> Vec<Gpu> {
        self.gpus.clone()
    }

    /// Adds a test.
    pub fn test(
        &mut self,
        name: impl Into<String>,
        test: impl FnOnce() -> Outcome + Send + 'static,
    ) {
        let is_exclusive = self.is_exclusive;
        self.trials.push(Trial::test(name, move || {
            let _shared =
                (!is_exclusive).then(|| DEVICES.read().unwrap_or_else(PoisonError::into_inner));
            let _alone =
                is_exclusive.then(|| DEVICES.write().unwrap_or_else(PoisonError::into_inner));
            Ok(test()?)
        }));
    }

    /// Adds a test that runs with no other.
    pub fn alone(&mut self, name: &str, test: impl FnOnce() -> Outcome + Send + 'static) {
        self.is_exclusive = true;
        self.test(name, test);
        self.is_exclusive = false;
    }

    /// Adds a test for each GPU that runs with no other, as one that captures a graph must.
    pub fn alone_on_each_gpu(
        &mut self,
        name: &str,
        test: impl Fn(&Gpu) -> Outcome + Clone + Send + 'static,
    ) {
        // A software adapter records no CUDA graph, and its tests are the slow ones.
        self.is_exclusive = self.gpus.iter().any(|gpu| !gpu.capabilities.is_software);
        self.on_each_gpu(name, test);
        self.is_exclusive = false;
    }

    /// Adds a test that this machine cannot run. It fails if it is run all the same.
    pub fn ignore(&mut self, name: impl Into<String>, reason: impl ToString) {
        let reason = reason.to_string();
        self.trials.push(Trial::test(name, || Err(reason.into())).with_ignored_flag(true));
    }

    /// Adds a test for each GPU, or an ignored one if there is none.
    pub fn on_each_gpu(
        &mut self,
        name: &str,
        test: impl Fn(&Gpu) -> Outcome + Clone + Send + 'static,
    ) {
        if self.gpus.is_empty() {
            self.ignore(format!("gpu::{name}"), "no GPU or software adapter was found");
        }
        for gpu in self.gpus() {
            let test = test.clone();
            self.test(format!("{}::{name}", gpu.label()), move || test(&gpu));
        }
    }

    /// Runs the tests. In CI, or with `TURBOQUANT_REQUIRE_GPU` set, finding no GPU is a failure.
    pub fn run(mut self) -> ExitCode {
        let is_set =
            |name| env::var(name).is_ok_and(|value| !matches!(&*value, "" | "0" | "false"));
        if self.wants_gpus
            && self.gpus.is_empty()
            && (is_set("CI") || is_set("TURBOQUANT_REQUIRE_GPU"))
        {
            self.test("an_adapter_is_present", || Gpu::named("wgpu").map(drop).map_err(Into::into));
        }
        let conclusion = libtest_mimic::run(&Arguments::from_args(), self.trials);
        // A device's own thread must have finished before exiting unloads the driver under it.
        self.gpus.iter().for_each(Gpu::wait_until_idle);
        conclusion.exit_code()
    }
}

/// Calls a method of a [`Suite`] with each function, under the function's name.
#[macro_export]
macro_rules! register {
    ($suite:ident.$method:ident: $($test:ident),+ $(,)?) => {
        $($suite.$method(stringify!($test), $test);)+
    };
}
