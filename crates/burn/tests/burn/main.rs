//! Tests of `QuantizedKv`, on Flex and on every GPU or software adapter that the machine has.

mod across_devices;
mod ageing;
mod attention;
mod capture;
mod footprint;
mod latent;
mod life_cycle;
mod masks;
mod padding;
mod pool;
mod pre_dequant;
mod profiles;
mod refusals;
mod sparse;
mod support;
mod variants;

use burn::tensor::Device;
use std::process::ExitCode;
use turboquant_testkit::{Outcome, Suite, register};

/// A suite whose tests take a burn device.
struct Devices(Suite);

impl Devices {
    fn on_each_gpu(&mut self, name: &str, test: fn(&Device) -> Outcome) {
        self.0.on_each_gpu(name, move |gpu| test(&Device::new(gpu.device.clone())));
    }

    fn on_cpu(&mut self, name: &str, test: fn(&Device) -> Outcome) {
        self.0.test(format!("cpu::{name}"), move || test(&Device::flex()));
    }

    fn alone(&mut self, name: &str, test: fn(&Device) -> Outcome) {
        self.on_cpu(name, test);
        self.alone_on_each_gpu(name, test);
    }

    fn alone_on_each_gpu(&mut self, name: &str, test: fn(&Device) -> Outcome) {
        self.0.alone_on_each_gpu(name, move |gpu| test(&Device::new(gpu.device.clone())));
    }

    fn everywhere(&mut self, name: &str, test: fn(&Device) -> Outcome) {
        self.on_cpu(name, test);
        self.on_each_gpu(name, test);
    }
}

fn the_readme_shows_the_compiled_example() -> Outcome {
    let readme = include_str!("../../../../README.md");
    let marked: Vec<&str> = include_str!("../../examples/attention.rs")
        .lines()
        .filter(|line| line.contains(" // "))
        .map(str::trim)
        .collect();
    assert_eq!(marked.len(), 5);
    for line in marked {
        assert!(readme.contains(line), "the README lacks `{line}`");
    }
    Ok(())
}

fn main() -> ExitCode {
    let mut devices = Devices(Suite::default());
    attention::register(&mut devices);
    across_devices::register(&mut devices);
    capture::register(&mut devices);
    ageing::register(&mut devices);
    latent::register(&mut devices);
    life_cycle::register(&mut devices);
    masks::register(&mut devices);
    padding::register(&mut devices);
    pre_dequant::register(&mut devices);
    profiles::register(&mut devices);
    sparse::register(&mut devices);
    refusals::register(&mut devices);
    pool::register(&mut devices);
    variants::register(&mut devices);
    let Devices(mut suite) = devices;
    footprint::register(&mut suite);
    register!(suite.test: the_readme_shows_the_compiled_example);
    suite.run()
}
