//! What comes out.

use crate::Devices;
use crate::support::*;
use burn::tensor::{DType, Device, Tensor};
use burn_turboquant::{Error, Mode};
use turboquant_core::Masking;
use turboquant_testkit::{Outcome, register};
use turboquant_verify::{Tolerance, compare_vectors, exact_attention};

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere:
        unquantized_it_is_plain_causal_attention,
        attend_reads_what_dequantize_shows,
        chunks_give_the_same_cache_and_outputs,
        append_then_attend_is_forward,
        views_give_the_same_cache_as_contiguous_tensors,
        sixteen_bit_dtypes_are_kept_or_refused,
        fusion_and_threads_change_nothing,
    );
}

fn unquantized_it_is_plain_causal_attention(device: &Device) -> Outcome {
    let mut tokens = Tokens::new(200, device);
    tokens.values = tokens.values.narrow(3, 0, 32);
    let mut kv =
        config().with_format("k16v16".parse()?).with_value_dim(32).with_scale(0.2).init(device)?;
    let output = host(tokens.clone().forward(&mut kv));
    let [queries, keys, values] = [tokens.queries, tokens.keys, tokens.values].map(host);
    // f32 inputs are stored with 11 bits.
    compare_vectors(
        output.data(),
        exact_attention(&queries, &keys, &values, Masking::Causal, 0.2).data(),
        1e-3,
    )?;
    Ok(())
}

fn attend_reads_what_dequantize_shows(device: &Device) -> Outcome {
    let (tokens, mut kv) = (Tokens::new(300, device), config().init(device)?);
    tokens.clone().append(&mut kv)?;
    let [keys, values] = contents(&kv);
    let queries = tokens.slice(0..3).queries;
    let expected = exact_attention(&host(queries.clone()), &keys, &values, Masking::Full, 0.125);
    compare_vectors(host(kv.attend(queries)?).data(), expected.data(), tolerance(&kv).bound())?;
    compare_vectors(values.data(), host(tokens.values).data(), 0.09)?;
    Ok(())
}

fn chunks_give_the_same_cache_and_outputs(device: &Device) -> Outcome {
    let tokens = Tokens::new(300, device);
    let (mut whole, mut chunked) = (config().init(device)?, config().init(device)?);
    let expected = tokens.clone().forward(&mut whole);
    let outputs =
        [0..128, 128..129, 129..300].map(|range| tokens.slice(range).forward(&mut chunked));
    assert_close(Tensor::cat(outputs.to_vec(), 2), expected, tolerance(&whole));
    assert_eq!(contents(&chunked), contents(&whole));
    Ok(())
}

/// The steps take the balance and open two pages, for which the queries must have been kept.
fn append_then_attend_is_forward(device: &Device) -> Outcome {
    let tokens = Tokens::new(60, device);
    // A software adapter would compile burn's kernels anew at each length of a dense cache.
    for mode in
        [Mode::Packed].into_iter().chain((*device == Device::flex()).then_some(Mode::PreDequant))
    {
        let config = config().with_format("k4v4+page=32".parse()?).with_mode(mode);
        let (mut fused, mut apart) = (config.init(device)?, config.init(device)?);
        for token in (0..60).map(|position| tokens.slice(position..position + 1)) {
            let expected = token.clone().forward(&mut fused);
            token.clone().append(&mut apart)?;
            assert_close(apart.attend(token.queries.clone())?, expected, Tolerance::Single);
            let _ = apart.attend(token.queries * 2)?;
            assert_eq!(contents(&apart), contents(&fused));
        }
    }
    Ok(())
}

fn views_give_the_same_cache_as_contiguous_tensors(device: &Device) -> Outcome {
    let tokens = Tokens::new(60, device);
    let mut plain = config().init(device)?;
    let expected = tokens.clone().forward(&mut plain);

    let stored_as = |tensor: Tensor<4>| Tensor::<4>::from_data(tensor.into_data(), device);
    let transposed = |a, b| tokens.map(|tensor| stored_as(tensor.swap_dims(a, b)).swap_dims(a, b));
    let slice_of_fused = tokens.map(|tensor| {
        let [batch, heads, length, dim] = tensor.dims();
        stored_as(Tensor::cat(vec![Tensor::ones([batch, heads, length, 3], device), tensor], 3))
            .narrow(3, 3, dim)
    });
    for view in [transposed(1, 2), transposed(2, 3), slice_of_fused] {
        let mut kv = config().init(device)?;
        assert_close(view.forward(&mut kv), expected.clone(), Tolerance::Single);
        assert_eq!(contents(&kv), contents(&plain));
    }
    Ok(())
}

fn sixteen_bit_dtypes_are_kept_or_refused(device: &Device) -> Outcome {
    for dtype in [DType::F16, DType::BF16] {
        let convert =
            |tensor: Tensor<4>, to| Tensor::<4>::from_data(tensor.into_data(), (device, to));
        let tokens = Tokens::new(60, device).map(|tensor| convert(tensor, dtype));
        let mut kv = config().init(device)?;
        if !device.supports_dtype(dtype) {
            assert!(
                matches!(tokens.append(&mut kv), Err(Error::UnsupportedDType { given, .. }) if given == dtype)
            );
            continue;
        }
        let output = tokens.clone().forward(&mut kv);
        assert_eq!((output.dtype(), kv.dequantize()?.0.dtype()), (dtype, dtype));
        let widened = tokens.map(|tensor| convert(tensor, DType::F32));
        assert_close(output, widened.forward(&mut config().init(device)?), Tolerance::Half);
    }
    Ok(())
}

fn fusion_and_threads_change_nothing(device: &Device) -> Outcome {
    let tokens = Tokens::new(140, device);
    let ranges = [0..100, 100..101, 101..102, 102..140];
    let settle = |tensor: Tensor<4>| Tensor::<4>::from_data(tensor.into_data(), device);

    let mut eager = config().init(device)?;
    let expected = ranges.clone().map(|range| {
        let Tokens { queries, keys, values } = tokens.slice(range);
        settle(eager.forward(settle(queries), settle(keys * 2), settle(values + 1)).unwrap()) + 1
    });

    // Nothing waits for the device here, and each step comes from another thread.
    let mut lazy = config().with_max_tokens(140).init(device)?;
    let outputs = ranges.map(|range| {
        let (Tokens { queries, keys, values }, lazy) = (tokens.slice(range), &mut lazy);
        std::thread::scope(|scope| {
            scope.spawn(|| lazy.forward(queries, keys * 2, values + 1).unwrap() + 1).join().unwrap()
        })
    });
    assert_close(
        Tensor::cat(outputs.to_vec(), 2),
        Tensor::cat(expected.to_vec(), 2),
        Tolerance::Single,
    );
    assert_eq!(contents(&lazy), contents(&eager));
    Ok(())
}
