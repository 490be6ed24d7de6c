//! Reading vectors from `.npy`, `.fvecs` and text.

use super::{MAX_DIM, text};
use crate::file::read_bytes;
use half::f16;
use npyz::{NpyFile, NpyHeader, Order};
use std::io;
use std::path::{Path, PathBuf};

/// Why a file of vectors could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", path.display())]
pub struct VectorFileError {
    path: PathBuf,
    reason: String,
}

/// The vectors of a file: at least one, and all finite.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Vectors {
    /// Values in each.
    pub dim: usize,
    /// One vector after another.
    pub values: Vec<f32>,
    /// The word of each, if the file has them.
    pub words: Option<Vec<String>>,
}

pub(super) const TOO_LARGE: &str = "its vectors are too many for this machine's memory";
const NPY: &[u8] = b"\x93NUMPY";

impl Vectors {
    /// Reads a file.
    ///
    /// # Errors
    /// If it is missing, malformed or empty.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, VectorFileError> {
        let path = path.as_ref();
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        (read_bytes(path).map_err(|error| error.to_string()))
            .and_then(|bytes| Self::parse(&bytes, &extension))
            .map_err(|reason| VectorFileError { path: path.to_owned(), reason })
    }

    fn parse(bytes: &[u8], extension: &str) -> Result<Self, String> {
        let vectors = match (bytes.starts_with(NPY), extension) {
            (true, _) => npy(bytes)?,
            (false, "npy") => return Err("it does not start as a .npy file does".into()),
            (false, "fvecs") => fvecs(bytes)?,
            (false, _) => text::read(bytes)?,
        };
        match vectors.values.iter().position(|value| !value.is_finite()) {
            Some(at) => Err(format!("vector {} has {}", at / vectors.dim, vectors.values[at])),
            None if vectors.values.is_empty() => Err("it has no vectors".into()),
            None => Ok(vectors),
        }
    }
}

pub(super) fn checked_dim(dim: usize) -> Result<usize, String> {
    match dim {
        1..=MAX_DIM => Ok(dim),
        _ => Err(format!("expected vectors of 1 to {MAX_DIM} values, got {dim}")),
    }
}

pub(super) fn reserve<T>(list: &mut Vec<T>, count: usize) -> Result<(), String> {
    list.try_reserve_exact(count).map_err(|_| TOO_LARGE.into())
}

fn npy(bytes: &[u8]) -> Result<Vectors, String> {
    let mut data = bytes;
    let header = NpyHeader::from_reader(&mut data)
        .map_err(|error| format!("its header is cut short or malformed: {error}"))?;
    let (count, dim) = match *header.shape() {
        [dim] => (1, checked_dim(dim as usize)?),
        [count, dim] => (count as usize, checked_dim(dim as usize)?),
        ref shape => return Err(format!("expected the shape [vectors, dim], got {shape:?}")),
    };
    let file = NpyFile::with_header(header.clone(), data);
    let size = header.dtype().num_bytes().unwrap_or(0);
    if count.checked_mul(dim).and_then(|values| values.checked_mul(size)) != Some(data.len()) {
        return Err(format!("{} bytes are not {count} vectors of {dim}; is it whole?", data.len()));
    }
    let stored: Box<dyn Iterator<Item = io::Result<f32>>> = match size {
        2 => file.data().map(|all| Box::new(all.map(|value| value.map(f16::to_f32))) as _),
        8 => file.data::<f64>().map(|all| Box::new(all.map(|value| Ok(value? as f32))) as _),
        _ => file.data::<f32>().map(|all| Box::new(all) as _),
    }
    .map_err(|_| format!("expected float16, float32 or float64, got {}", header.dtype().descr()))?;

    let mut values = Vec::new();
    reserve(&mut values, count * dim)?;
    values.resize(count * dim, 0.0);
    for (at, value) in stored.enumerate() {
        let place = if header.order() == Order::C { at } else { at % count * dim + at / count };
        values[place] = value.map_err(|error| error.to_string())?;
    }
    Ok(Vectors { dim, values, words: None })
}

/// Each vector is its length as a 32-bit integer, and then its values.
fn fvecs(bytes: &[u8]) -> Result<Vectors, String> {
    let length = bytes.first_chunk().ok_or("it has no vectors")?;
    let dim = checked_dim(u32::from_le_bytes(*length) as usize)?;
    let mut values = Vec::with_capacity(bytes.len() / 4);
    for (index, record) in bytes.chunks(4 * (1 + dim)).enumerate() {
        if record.len() != 4 * (1 + dim) || !record.starts_with(length) {
            return Err(format!(
                "vector {index} is cut short, or is not of {dim} values as the first"
            ));
        }
        values.extend(record[4..].as_chunks().0.iter().copied().map(f32::from_le_bytes));
    }
    Ok(Vectors { dim, values, words: None })
}
