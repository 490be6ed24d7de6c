//! Seeded mutations of good input, for the parsers above `turboquant-core`, which has its own. None may
//! panic, and what is accepted must be usable.

use std::fmt::{Debug, Display};
use std::fs;
use std::path::Path;
use std::str::FromStr;
use tempfile::TempDir;
use turboquant_autotune::trial::Batch;
use turboquant_core::ModelFormat;
use turboquant_llama::replay::Workload;
use turboquant_llama::{Checkpoint, LlamaConfig};
use turboquant_matrix::{Matrix, Report};
use turboquant_runtime::plans::profile::{Identity, Profile};
use turboquant_runtime::plans::{Heads, Tokens};
use turboquant_testkit::{Outcome, Suite, register};
use turboquant_verify::{HostTensor, mutations, tensor_file};

pub fn register(suite: &mut Suite) {
    register!(suite.test:
        fuzzed_sizes_print_as_they_parse,
        fuzzed_model_configs_have_a_cache_or_an_error,
        fuzzed_workloads_hold_together,
        fuzzed_profiles_name_real_calls,
        fuzzed_matrices_and_results_never_panic,
        fuzzed_tensor_files_give_whole_tensors,
    );
}

/// Gives `read` each mutation of the file `good`, under the same name. Some must pass, and some not.
fn fuzz(good: impl AsRef<Path>, read: impl Fn(&Path) -> bool) -> Outcome {
    let (folder, good) = (TempDir::new()?, good.as_ref());
    let (path, mut verdicts) = (folder.path().join(good.file_name().unwrap()), [0; 2]);
    for bytes in mutations(&fs::read(good)?, 1) {
        fs::write(&path, bytes)?;
        verdicts[usize::from(read(&path))] += 1;
    }
    assert!(!verdicts.contains(&0), "{}: {verdicts:?}", good.display());
    Ok(())
}

fn fuzzed_sizes_print_as_they_parse() -> Outcome {
    fn check<T: FromStr + Display + Debug + PartialEq>(good: &str) {
        let texts = mutations(good.as_bytes(), 1);
        let sizes: Vec<T> = texts.flat_map(|text| String::from_utf8_lossy(&text).parse()).collect();
        assert!(!sizes.is_empty());
        for size in sizes {
            assert_eq!(size.to_string().parse().ok(), Some(size));
        }
    }
    check::<Batch>("1x128K+31x1K");
    check::<Heads>("32/8x128");
    check::<Tokens>("128K");
    Ok(())
}

fn fuzzed_model_configs_have_a_cache_or_an_error() -> Outcome {
    for family in ["llama", "mistral", "qwen2", "qwen3", "smollm3"] {
        fuzz(format!("../llama/tests/reference/{family}/config.json"), |path| {
            let shape = Checkpoint::open_cache_shape(path.parent().unwrap().to_str().unwrap());
            if let Ok(shape) = shape {
                let tokens = shape.tokens_in(&ModelFormat::default(), 1 << 40).unwrap();
                assert!(
                    tokens != Some(0) && shape.dense_tokens_in(1 << 40) != Some(0),
                    "{shape:?}"
                );
            }
            let check = |config: &LlamaConfig| {
                assert!(config.heads.is_multiple_of(config.kv_heads), "{config:?}");
                assert_eq!(config.cache_shape().layers.len(), config.layers);
            };
            LlamaConfig::load(path).inspect(check).is_ok()
        })?;
    }
    Ok(())
}

fn fuzzed_workloads_hold_together() -> Outcome {
    fuzz("../../configs/workloads/amd.toml", |path| {
        let check = |workload: &Workload| assert!(workload.total() >= workload.longest());
        Workload::load(path)
            .inspect(check)
            .and_then(|workload| LlamaConfig::of_shape(workload.model))
            .is_ok()
    })
}

fn fuzzed_profiles_name_real_calls() -> Outcome {
    let device = Identity::new("AMD Instinct MI300X", "hip");
    fuzz("../../configs/profiles/amd-instinct-mi300x-hip.toml", |path| {
        let check = |profile: &Profile| {
            assert!(profile.entries().iter().all(|entry| entry.key.check().is_ok()), "{profile:?}");
        };
        Profile::load(path, &device).inspect(check).is_ok()
    })
}

fn fuzzed_matrices_and_results_never_panic() -> Outcome {
    fuzz("../../configs/matrix.toml", |path| Matrix::load(path).is_ok())?;
    for results in ["cpu", "h200-cuda"] {
        fuzz(format!("../../benches/results/{results}.json"), |path| {
            let check = |report: &Report| {
                assert!(!report.to_string().is_empty() && report.chart().ends_with("</svg>\n"));
            };
            Report::load(&[path.into()]).inspect(check).is_ok()
        })?;
    }
    Ok(())
}

fn fuzzed_tensor_files_give_whole_tensors() -> Outcome {
    let folder = TempDir::new()?;
    let good = folder.path().join("good.safetensors");
    tensor_file::write(&good, &[("q", &HostTensor::normal([1, 2, 3, 4], 1))])?;
    fuzz(good, |path| {
        let check = |[stored]: &[tensor_file::Stored; 1]| {
            assert_eq!(stored.tensor.data().len(), stored.tensor.dims().iter().product::<usize>());
        };
        tensor_file::read(path, ["q"]).inspect(check).is_ok()
    })
}
