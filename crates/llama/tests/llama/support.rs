use burn::tensor::{DType, Device, FloatDType};
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use tempfile::TempDir;
use turboquant_llama::{Checkpoint, Error, Llama, ModelCache};

/// Tests run in their crate's folder.
pub fn reference(name: &str) -> PathBuf {
    Path::new("tests/reference").join(name)
}

pub fn read_json<T: serde::de::DeserializeOwned>(path: PathBuf) -> T {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn load(folder: impl AsRef<Path>) -> Result<Llama, Error> {
    Llama::load(&Checkpoint::from_folder(folder)?, FloatDType::F32, &Device::flex())
}

/// A copy of a tiny checkpoint, with `changes` made to its `config.json`.
pub fn edited(family: &str, changes: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in fs::read_dir(reference(family)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let mut config: serde_json::Map<String, Value> =
        read_json(reference(family).join("config.json"));
    config.extend(changes.as_object().unwrap().clone());
    fs::write(folder.path().join("config.json"), serde_json::to_string_pretty(&config).unwrap())
        .unwrap();
    folder
}

/// The logits at each position, with the tokens run in chunks of the given lengths.
pub fn logits(model: &Llama, format: &str, tokens: &[u32], chunks: &[usize]) -> Vec<Vec<f32>> {
    logits_after(model, &mut model.new_cache(format.parse().unwrap()).unwrap(), tokens, chunks)
}

/// The same, going on from `cache`.
pub fn logits_after(
    model: &Llama,
    cache: &mut ModelCache,
    tokens: &[u32],
    chunks: &[usize],
) -> Vec<Vec<f32>> {
    assert_eq!(chunks.iter().sum::<usize>(), tokens.len());
    let mut rows = Vec::new();
    for &chunk in chunks {
        let tokens = model.tokens(&[&tokens[rows.len()..][..chunk]]).unwrap();
        let logits = model.logits(model.forward(tokens, cache).unwrap());
        let logits = logits.into_data().convert_dtype(DType::F32);
        rows.extend(
            logits.as_slice().unwrap().chunks(model.config().vocab_size).map(<[f32]>::to_vec),
        );
    }
    rows
}

pub fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let shifted = logits.iter().map(|&logit| f64::from(logit - largest));
    let total = shifted.clone().map(f64::exp).sum::<f64>().ln();
    shifted.map(|logit| logit - total).collect()
}

pub fn kl(from: &[f32], to: &[f32]) -> f64 {
    log_softmax(from).iter().zip(log_softmax(to)).map(|(p, q)| p.exp() * (p - q)).sum()
}
