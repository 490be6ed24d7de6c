//! Reading vectors from `.npy`, `.fvecs` and GloVe or word2vec text.

use super::MAX_DIM;
use crate::file::{decode_text, read_bytes};
use half::f16;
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
        let vectors = match (bytes.strip_prefix(NPY), extension) {
            (Some(rest), _) => npy(rest)?,
            (None, "npy") => return Err("it does not start as a .npy file does".into()),
            (None, "fvecs") => fvecs(bytes)?,
            (None, _) => text(&decode_text(bytes).ok_or("it is not .npy, .fvecs or text")?)?,
        };
        match vectors.values.iter().position(|value| !value.is_finite()) {
            Some(at) => Err(format!("vector {} has {}", at / vectors.dim, vectors.values[at])),
            None if vectors.values.is_empty() => Err("it has no vectors".into()),
            None => Ok(vectors),
        }
    }
}

fn checked_dim(dim: usize) -> Result<usize, String> {
    match dim {
        1..=MAX_DIM => Ok(dim),
        _ => Err(format!("expected vectors of 1 to {MAX_DIM} values, got {dim}")),
    }
}

/// `bytes` follow the magic: a version, the header's length, and a Python dict.
fn npy(bytes: &[u8]) -> Result<Vectors, String> {
    let (length, rest) = match bytes {
        [1, _, a, b, rest @ ..] => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => return Err("it is cut short, or of a .npy version above 3".into()),
    };
    let (header, data) = rest.split_at_checked(length as usize).ok_or("its header is cut short")?;
    let header = String::from_utf8_lossy(header).replace([' ', '\'', '"', '('], "");
    let field = |name: &str, ends: &[char]| {
        let value =
            header.split_once(&format!("{name}:")).and_then(|(_, rest)| rest.split(ends).next());
        value.ok_or(format!("its header has no `{name}`"))
    };
    let shape = field("shape", &[')'])?;
    let sizes = shape.split_terminator(',').map(|size| size.trim_end_matches('L').parse().ok());
    let (count, dim): (usize, _) = match sizes.collect::<Option<Vec<_>>>().as_deref() {
        Some(&[dim]) => (1, checked_dim(dim)?),
        Some(&[count, dim]) => (count, checked_dim(dim)?),
        _ => return Err(format!("expected the shape (vectors, dim), got ({shape})")),
    };
    let (size, read): (usize, fn(&[u8]) -> f32) = match field("descr", &[',', '}'])? {
        "<f2" => (2, |bytes| f16::from_le_bytes(array(bytes)).to_f32()),
        ">f2" => (2, |bytes| f16::from_be_bytes(array(bytes)).to_f32()),
        "<f4" => (4, |bytes| f32::from_le_bytes(array(bytes))),
        ">f4" => (4, |bytes| f32::from_be_bytes(array(bytes))),
        "<f8" => (8, |bytes| f64::from_le_bytes(array(bytes)) as f32),
        ">f8" => (8, |bytes| f64::from_be_bytes(array(bytes)) as f32),
        other => return Err(format!("expected float16, float32 or float64, got `{other}`")),
    };
    if count.checked_mul(dim * size) != Some(data.len()) {
        return Err(format!("{} bytes are not {count} vectors of {dim}; is it whole?", data.len()));
    }
    let [row_stride, column_stride] = match field("fortran_order", &[',', '}'])? {
        "False" => [dim, 1],
        "True" => [1, count],
        other => return Err(format!("its `fortran_order` is `{other}`")),
    };
    let value =
        |at: usize| read(&data[(at / dim * row_stride + at % dim * column_stride) * size..]);
    Ok(Vectors { dim, values: (0..count * dim).map(value).collect(), words: None })
}

fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *bytes.first_chunk().expect("the length was checked")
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

/// A line is a word and its values, or in a file with no words just the values. A word may look like
/// a number, and some of GloVe's have spaces.
fn text(text: &str) -> Result<Vectors, String> {
    let lines = text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    let mut lines: Vec<(usize, Vec<&str>)> =
        lines.map(|(index, line)| (index + 1, line.split_ascii_whitespace().collect())).collect();
    // word2vec starts with the number of vectors, and their length.
    if let [(_, first), (_, second), ..] = &lines[..]
        && let [count, dim] = first[..]
        && dim.parse() == Ok(second.len() - 1)
        && let Ok(count) = count.parse::<usize>()
    {
        lines.remove(0);
        if count != lines.len() {
            return Err(format!(
                "its first line promises {count} vectors, and it has {}",
                lines.len()
            ));
        }
    }
    let is_number = |field: &str| field.parse::<f32>().is_ok_and(f32::is_finite);
    let has_words = lines.iter().any(|(_, fields)| !is_number(fields[0]));
    let (_, first) = lines.first().ok_or("it has no vectors")?;
    let is_csv = first[0].strip_suffix([',', ';']).is_some_and(is_number);
    if has_words && (first.len() == 1 || is_csv) {
        return Err("expected numbers with spaces or tabs between them, not commas".into());
    }
    let dim = checked_dim(first.len() - usize::from(has_words))?;

    let (mut values, mut words) = (Vec::new(), Vec::new());
    for (number, fields) in &lines {
        let (word, numbers) = fields.split_at(fields.len().saturating_sub(dim));
        if word.is_empty() == has_words
            || numbers.len() != dim
            || word.iter().skip(1).any(|part| is_number(part))
        {
            let given = fields.len() - usize::from(has_words);
            return Err(format!("line {number} has {given} values, and the first has {dim}"));
        }
        for field in numbers {
            values.push(
                field.parse().map_err(|_| format!("line {number}: `{field}` is not a number"))?,
            );
        }
        words.push(word.join(" "));
    }
    Ok(Vectors { dim, values, words: has_words.then_some(words) })
}
