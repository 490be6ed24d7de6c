//! Tests of the built binary.

mod attend;
mod bench;
mod fuzz;
mod generate;
mod hardware;
mod hub;
mod mock_hub;
mod quality;
mod serving;
mod sessions;
mod support;
#[cfg(target_os = "linux")]
mod surroundings;
mod tune;

use std::process::ExitCode;
use support::{json, refusal, turboquant};
use turboquant_kernels::Gpu;
use turboquant_testkit::{Outcome, Suite, register};

fn main() -> ExitCode {
    let mut suite = Suite::default();
    generate::register(&mut suite);
    attend::register(&mut suite);
    fuzz::register(&mut suite);
    hardware::register(&mut suite);
    hub::register(&mut suite);
    bench::register(&mut suite);
    quality::register(&mut suite);
    sessions::register(&mut suite);
    serving::register(&mut suite);
    #[cfg(target_os = "linux")]
    surroundings::register(&mut suite);
    tune::register(&mut suite);
    register!(suite.test: devices_ends_with_the_cpu, bad_usage_exits_with_2);
    register!(suite.on_each_gpu: devices_lists_the_gpu);
    suite.run()
}

fn devices_ends_with_the_cpu() -> Outcome {
    let devices = json(&mut turboquant(["devices"]));
    let cpu = devices.as_array().unwrap().last().unwrap();
    assert_eq!((&cpu["runtime"], &cpu["routine"]), (&"cpu".into(), &"cpu".into()));
    Ok(())
}

fn devices_lists_the_gpu(gpu: &Gpu) -> Outcome {
    let devices = json(&mut turboquant(["devices"]));
    let entry =
        devices.as_array().unwrap().iter().find(|entry| entry["device"] == gpu.label()).unwrap();
    assert_eq!(entry["name"], gpu.name);
    assert_eq!(entry["routine"], support::routine_of(gpu));
    Ok(())
}

fn bad_usage_exits_with_2() -> Outcome {
    let cases = [
        (["--format", "k4v5"], "did you mean `k4v4`?"),
        (["--device", "tpu"], "unknown device `tpu`: expected auto, cpu"),
        (["--device", "cuda:99"], "cuda"),
        (["--device", "wgpu:99"], "wgpu"),
        (["--max-tokens", "0"], "--max-tokens"),
        (["--temperature", "-1"], "expected a temperature of 0 or more, got -1"),
        (["--model", "./absent"], "`./absent` is not a folder"),
    ];
    for (flags, cause) in cases {
        let message = refusal(turboquant(["generate", "--prompt", "Hello"]).args(flags), 2);
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}
