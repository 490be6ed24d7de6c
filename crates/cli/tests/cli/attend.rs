use crate::support::*;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use std::path::PathBuf;
use tempfile::TempDir;
use turboquant_core::{Masking, Precision};
use turboquant_kernels::Gpu;
use turboquant_testkit::{Outcome, Suite, register};
use turboquant_verify::{HostTensor, Scoring, compare_vectors, exact_attention, relative_error};

pub fn register(suite: &mut Suite) {
    register!(suite.test: attend_reports_the_error_of_what_it_writes, attend_takes_a_window_and_a_soft_cap, attend_refuses_bad_files);
    register!(suite.on_each_gpu: attend_agrees_with_the_cpu);
}

fn tensors(dims: [[usize; 3]; 3]) -> [HostTensor; 3] {
    let mut seed = 0;
    dims.map(|[heads, tokens, dim]| {
        seed += 1;
        HostTensor::normal([1, heads, tokens, dim], seed)
    })
}

fn good() -> [HostTensor; 3] {
    tensors([[6, 20, 64], [2, 500, 64], [2, 500, 64]])
}

fn save(folder: &TempDir, tensors: &[HostTensor]) -> PathBuf {
    let bytes: Vec<_> =
        tensors.iter().map(|tensor| Precision::F32.to_bytes(tensor.data())).collect();
    let views = tensors.iter().zip(&bytes).map(|(tensor, bytes)| {
        TensorView::new(Dtype::F32, tensor.dims()[1..].to_vec(), bytes).unwrap()
    });
    let path = folder.path().join("qkv.safetensors");
    safetensors::serialize_to_file(["q", "k", "v"].into_iter().zip(views), None, &path).unwrap();
    path
}

fn attend_reports_the_error_of_what_it_writes() -> Outcome {
    let (folder, tensors) = (TempDir::new()?, good());
    let (file, out) = (save(&folder, &tensors), folder.path().join("out.safetensors"));
    let [queries, keys, values] = &tensors;
    let exact = exact_attention(queries, keys, values, Masking::Causal, 0.1);

    let mut errors = Vec::new();
    for (format, bits) in [("k2v2", 2.0), ("K4V4", 4.0), ("k8v8", 8.0), ("k16v16", 16.0)] {
        let report = json(
            turboquant([
                "attend", "--device", "cpu", "--scale", "0.1", "--format", format, "--out",
            ])
            .args([&out, &file]),
        );
        errors.push(relative_error(&read_out(&out), exact.data()));
        compare_vectors(&[number(&report["relative_error"])], &errors[errors.len() - 1..], 1e-9)?;
        // 480 coded tokens with their fields, and 36 exact ones in f32. Protected keys add four pages'
        // offsets and directions, a query for each exact token, and the balance.
        let protection = if bits < 16.0 { 480 * 2 + 4 * 256 + 36 * 256 + 288 } else { 0 };
        let bytes = 480.0 * (16.0 * bits + 4.0) + f64::from(36 * 512 + protection);
        assert_eq!(number(&report["cache_bytes"]), 2.0 * bytes, "{report}");
        compare_vectors(&[number(&report["bits_per_value"])], &[bytes / 8000.0], 1e-9)?;
    }
    assert!(
        errors.is_sorted_by(|more, less| *more > 3.0 * less)
            && errors[1] < 0.13
            && errors[3] < 1e-3,
        "{errors:?}"
    );
    Ok(())
}

fn attend_agrees_with_the_cpu(gpu: &Gpu) -> Outcome {
    let folder = TempDir::new()?;
    let (file, out) = (save(&folder, &good()), folder.path().join("out.safetensors"));
    let [on_gpu, on_cpu] = [&gpu.label(), "cpu"].map(|device| {
        json(turboquant(["attend", "--device", device, "--out"]).args([&out, &file]));
        read_out(&out)
    });
    // Each device codes the tokens itself, and rounding may move a pair to another point.
    compare_vectors(&on_gpu, &on_cpu, 1e-2)?;
    Ok(())
}

fn attend_takes_a_window_and_a_soft_cap() -> Outcome {
    let (folder, tensors) = (TempDir::new()?, good());
    let (file, out) = (save(&folder, &tensors), folder.path().join("out.safetensors"));
    let flags = [
        "attend",
        "--device",
        "cpu",
        "--format",
        "k16v16",
        "--window",
        "40",
        "--softcap",
        "0.5",
        "--out",
    ];
    assert!(number(&json(turboquant(flags).arg(&out).arg(file))["relative_error"]) < 1e-3);
    let mut scoring = Scoring::from(0.125);
    (scoring.sliding_window, scoring.soft_cap) = (Some(40), Some(0.5));
    let [queries, keys, values] = &tensors;
    compare_vectors(
        &read_out(&out),
        exact_attention(queries, keys, values, Masking::Causal, scoring).data(),
        1e-3,
    )?;
    Ok(())
}

fn attend_refuses_bad_files() -> Outcome {
    let folder = TempDir::new()?;
    let attend = |file: &PathBuf| refusal(turboquant(["attend", "--device", "cpu"]).arg(file), 2);
    let mut with_nan = good();
    with_nan[1] =
        with_nan[1].map(|index, value| if index == [0, 1, 7, 3] { f32::NAN } else { value });
    let cases = [
        (&good()[..2], "it has no tensor `v`; it has [\"k\", \"q\"]"),
        (&with_nan, "`k` has NaN at [1, 7, 3]"),
        (
            &tensors([[2, 9, 64], [2, 8, 64], [2, 8, 64]]),
            "`q` with no more tokens, got q [2, 9, 64]",
        ),
        (
            &tensors([[2, 1, 64], [2, 8, 64], [2, 7, 64]]),
            "`k` and `v` with the same heads and tokens",
        ),
        (
            &tensors([[7, 1, 64], [2, 8, 64], [2, 8, 64]]),
            "a multiple of the 2 KV heads as query heads, got 7",
        ),
        (
            &tensors([[2, 1, 32], [2, 8, 64], [2, 8, 64]]),
            "expected queries with head dim 64, got 32",
        ),
        (&tensors([[2, 1, 63], [2, 8, 63], [2, 8, 63]]), "expected an even head dim"),
        (&tensors([[2, 0, 64], [2, 8, 64], [2, 8, 64]]), "none of them 0, got [2, 0, 64]"),
        (&good().map(|tensor| tensor.map(|_, value| value * 1e30)), "overflow f32"),
    ];
    for (tensors, cause) in cases {
        let message = attend(&save(&folder, tensors));
        assert!(message.contains(cause), "{message}");
    }

    let file = save(&folder, &good());
    let unwritable = file.join("out.safetensors");
    assert!(
        refusal(turboquant(["attend", "--device", "cpu", "--out"]).args([&unwritable, &file]), 1)
            .contains("cannot write")
    );
    std::fs::write(&file, &std::fs::read(&file)?[..1000])?;
    assert!(attend(&file).contains("qkv.safetensors: it is not a whole safetensors file"));
    assert!(attend(&unwritable).contains("out.safetensors: "));
    Ok(())
}
