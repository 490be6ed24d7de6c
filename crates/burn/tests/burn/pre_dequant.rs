//! Pre-dequant mode, against the packed cache on the CPU.

use crate::Devices;
use crate::support::*;
use burn::tensor::Device;
use burn_turboquant::{Format, Mode, Preset, Routine};
use turboquant_testkit::{Outcome, register};
use turboquant_verify::Tolerance;

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere: pre_dequant_has_the_loss_of_the_packed_cache);
    register!(devices.on_each_gpu: a_format_that_the_kernels_lack_is_refused_by_name);
}

fn pre_dequant_has_the_loss_of_the_packed_cache(device: &Device) -> Outcome {
    let cpu = Device::flex();
    let presets = Preset::all().iter().map(|preset| &*preset.name).filter(|_| *device == cpu);
    let names = presets.chain(["polar+sinks=4+window=16+offsets=on", "paper-mse3+rotation=dense"]);
    for format in names.flat_map(str::parse::<Format>) {
        let mut packed = config().with_format(format).init(&cpu)?;
        let mut dense = config().with_format(format).with_mode(Mode::PreDequant).init(device)?;
        let [on_cpu, on_device] = [&cpu, device].map(|device| Tokens::new(150, device));
        for range in [0..3, 3..149, 149..150] {
            let expected = on_cpu.slice(range.clone()).forward(&mut packed);
            assert_close(
                on_device.slice(range).forward(&mut dense),
                expected,
                tolerance_of_products(device),
            );
        }
        assert_close(
            dense.attend(on_device.slice(0..2).queries)?,
            packed.attend(on_cpu.slice(0..2).queries)?,
            tolerance_of_products(device),
        );
        assert_eq!(contents(&dense), contents(&packed), "{format}");
        assert_eq!(
            (dense.routine(), dense.memory().used_bytes),
            (Routine::PreDequant, packed.memory().used_bytes)
        );
        assert!(dense.memory().allocated_bytes > packed.memory().allocated_bytes);
    }
    Ok(())
}

/// burn multiplies f32 on tensor cores where there are any, which round to 11 bits.
fn tolerance_of_products(device: &Device) -> Tolerance {
    tolerance(&config().init(device).unwrap())
}

fn a_format_that_the_kernels_lack_is_refused_by_name(device: &Device) -> Outcome {
    let refusal = config().with_format("polar".parse()?).init(device).unwrap_err().to_string();
    assert!(
        refusal.contains("do not have the format `polar`; use the CPU, or pre-dequant mode"),
        "{refusal}"
    );
    Ok(())
}
