use crate::Devices;
use crate::support::*;
use burn::tensor::{Device, Tensor, TensorData};
use burn_turboquant::{QuantizedKvConfig, SparseValues};
use turboquant_testkit::{Outcome, register};
use turboquant_verify::{HostTensor, compare_vectors};

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere: values_are_skipped_only_under_the_threshold);
}

/// A sink has a logit of 20 and no value. Each other token has a weight of e^-20 and a value of e^20.
fn values_are_skipped_only_under_the_threshold(device: &Device) -> Outcome {
    let tensor = |tokens, element: fn(usize, usize) -> f32| {
        let dims = [1, KV_HEADS, tokens, DIM];
        let host = HostTensor::from_fn(dims, |[.., token, channel]| element(token, channel));
        Tensor::<4>::from_data(TensorData::new(host.data().to_vec(), dims), device)
    };
    let first_channel = |config: QuantizedKvConfig| {
        let mut kv = config.with_scale(1.0).init(device).unwrap();
        let keys = tensor(1000, |token, channel| if token + channel == 0 { 20.0 } else { 0.0 });
        let values = tensor(
            1000,
            |token, channel| if token > 0 && channel == 0 { 20f32.exp() } else { 0.0 },
        );
        kv.append(keys, values).unwrap();
        host(kv.attend(tensor(1, |_, channel| f32::from(channel == 0))).unwrap()).data()[0]
    };
    let sparse = |threshold| config().with_sparse_values(SparseValues::new(threshold).unwrap());
    // A one-hot vector is coded a few percent off. The 19 other exact tokens are never skipped.
    compare_vectors(&[first_channel(config())], &[999.0], 0.02)?;
    compare_vectors(&[first_channel(sparse(1e-9))], &[first_channel(config())], 1e-2)?;
    compare_vectors(&[first_channel(sparse(4e-9))], &[19.0], 1e-4)?;
    for threshold in [0.0, 1.0, -1e-6, f32::NAN] {
        assert!(SparseValues::new(threshold).is_err());
    }
    Ok(())
}
