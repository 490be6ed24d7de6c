//! A GPU beside the CPU.

use crate::Devices;
use crate::support::*;
use burn::tensor::Device;
use burn_turboquant::{Error, Operand};
use turboquant_testkit::{Outcome, register};
use turboquant_verify::{Tolerance, compare_vectors};

pub fn register(devices: &mut Devices) {
    register!(devices.on_each_gpu: bytes_written_on_one_backend_decode_on_the_other, tensors_of_another_device_are_refused);
}

fn bytes_written_on_one_backend_decode_on_the_other(gpu: &Device) -> Outcome {
    let cpu = Device::flex();
    for (from, to) in [(&cpu, gpu), (gpu, &cpu)] {
        let mut original = config().init(from)?;
        Tokens::new(201, from).slice(0..200).append(&mut original)?;
        let mut moved = original.to_device(to)?;
        assert_eq!(
            (moved.device(), moved.dims(), moved.memory()),
            (to, original.dims(), original.memory())
        );
        for (moved, original) in contents(&moved).iter().zip(contents(&original)) {
            compare_vectors(moved.data(), original.data(), Tolerance::Single.bound())?;
        }
        let tolerance = tolerance(&moved).max(tolerance(&original));
        let step = |kv: &mut _, device| Tokens::new(201, device).slice(200..201).forward(kv);
        assert_close(step(&mut moved, to), step(&mut original, from), tolerance);
    }
    Ok(())
}

fn tensors_of_another_device_are_refused(gpu: &Device) -> Outcome {
    let mut kv = config().init(gpu)?;
    let refusal =
        kv.append(Tokens::new(1, gpu).keys, Tokens::new(1, &Device::flex()).values).unwrap_err();
    assert!(
        matches!(&refusal, Error::Device { operand: Operand::Values, given, .. } if given.contains("Flex")),
        "{refusal}"
    );
    assert!(kv.is_empty());
    Ok(())
}
