//! Safetensors files of one sequence's `[heads, tokens, dim]` tensors.

use crate::HostTensor;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use std::io;
use std::path::{Path, PathBuf};
use turboquant_core::Precision;
use turboquant_core::file::{read_bytes, write_whole};

/// Why a file could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", path.display())]
pub struct ReadError {
    path: PathBuf,
    reason: String,
}

/// A tensor of a file, as a batch of one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stored {
    /// Its values.
    pub tensor: HostTensor,
    /// The type that the file has them in.
    pub precision: Precision,
}

/// The tensors of these names, which must be finite.
pub fn read<const N: usize>(path: &Path, names: [&str; N]) -> Result<[Stored; N], ReadError> {
    let refuse = |reason: String| ReadError { path: path.to_owned(), reason };
    let bytes = read_bytes(path).map_err(|error| refuse(error.to_string()))?;
    let file = SafeTensors::deserialize(&bytes)
        .map_err(|error| refuse(format!("it is not a whole safetensors file ({error})")))?;
    let tensors = names
        .iter()
        .map(|name| read_one(&file, name).map_err(refuse))
        .collect::<Result<Vec<_>, _>>()?;
    Ok(tensors.try_into().unwrap_or_else(|_| unreachable!("there is a tensor for each name")))
}

fn read_one(file: &SafeTensors, name: &str) -> Result<Stored, String> {
    let view = file.tensor(name).map_err(|_| {
        let mut names = file.names();
        names.sort_unstable();
        names.truncate(8);
        format!("it has no tensor `{name}`; it has {names:?}")
    })?;
    let dims = match *view.shape() {
        [heads, tokens, dim] | [1, heads, tokens, dim] if !view.data().is_empty() => {
            [1, heads, tokens, dim]
        }
        ref shape => {
            return Err(format!(
                "expected `{name}` of shape [heads, tokens, dim], none of them 0, got {shape:?}"
            ));
        }
    };
    let (precision, data) = match view.dtype() {
        Dtype::F32 => (Precision::F32, Precision::F32.from_bytes(view.data())),
        Dtype::F16 => (Precision::F16, Precision::F16.from_bytes(view.data())),
        Dtype::BF16 => (Precision::Bf16, Precision::Bf16.from_bytes(view.data())),
        // NumPy's default.
        Dtype::F64 => (
            Precision::F32,
            view.data()
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| f64::from_le_bytes(bytes) as f32)
                .collect(),
        ),
        other => return Err(format!("expected `{name}` in F32, F16, BF16 or F64, got {other}")),
    };
    match data.iter().position(|value| !value.is_finite()) {
        Some(at) => {
            let index = [at / (dims[2] * dims[3]), at / dims[3] % dims[2], at % dims[3]];
            Err(format!("`{name}` has {} at {index:?}", data[at]))
        }
        None => Ok(Stored { tensor: HostTensor::new(dims, data), precision }),
    }
}

/// Writes batches of one, in f32. The file appears whole or not at all.
pub fn write(path: &Path, tensors: &[(&str, &HostTensor)]) -> io::Result<()> {
    let bytes: Vec<Vec<u8>> =
        tensors.iter().map(|(_, tensor)| Precision::F32.to_bytes(tensor.data())).collect();
    let views = tensors.iter().zip(&bytes).map(|((name, tensor), bytes)| {
        Ok((*name, TensorView::new(Dtype::F32, tensor.dims()[1..].to_vec(), bytes)?))
    });
    views
        .collect::<Result<Vec<_>, _>>()
        .and_then(|views| safetensors::serialize(views, None))
        .map_err(io::Error::other)
        .and_then(|bytes| write_whole(path, bytes))
        .map_err(|error| io::Error::other(format!("cannot write {}: {error}", path.display())))
}
