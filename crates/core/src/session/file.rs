//! The session file, which `docs/reference/specification.md` describes.

use super::{Layer, Session, SessionError, version_1};
use crate::file::{read_bytes, write_private};
use crate::pool::{Paging, Progress};
use crate::{Format, HeadShape, Layout, MAX_TOKENS, Precision, Variant};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use std::error::Error;
use std::path::Path;

const VERSION: u64 = 2;
const HEADER: &str = "turboquant.session";
/// The only tensor of bytes, and so the file's last.
const CHECKSUM: &str = "crc32";
const DTYPES: [(Precision, Dtype); 3] =
    [(Precision::F32, Dtype::F32), (Precision::F16, Dtype::F16), (Precision::Bf16, Dtype::BF16)];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    version: u64,
    progress: Progress,
    layers: Vec<LayerHeader>,
    note: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct LayerHeader {
    format: Format,
    kv_heads: usize,
    key_dim: usize,
    value_dim: usize,
    sliding_window: Option<usize>,
    #[serde(default, skip_serializing_if = "Variant::is_plain")]
    variant: Variant,
    first_page: usize,
}

fn shapes(layout: &Layout, pages: usize) -> [Vec<usize>; 2] {
    [
        vec![pages, layout.kv_heads(), layout.block_words()],
        vec![layout.kv_heads(), layout.exact_elements_per_head()],
    ]
}

fn names(layer: usize) -> [String; 2] {
    ["pages", "exact"].map(|part| format!("layers.{layer}.{part}"))
}

impl Session {
    /// Writes it as a safetensors file, whole or not at all. Only its owner can read a new one.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), SessionError> {
        let path = path.as_ref();
        let write = || Ok(write_private(path, self.to_bytes()?)?);
        write().map_err(|error: Box<dyn Error>| SessionError::Write {
            path: path.to_owned(),
            reason: error.to_string(),
        })
    }

    /// Reads and checks a file.
    ///
    /// # Errors
    /// If it is missing, damaged, or of a later version.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, SessionError> {
        let path = path.as_ref();
        let read = || Self::from_bytes(&read_bytes(path)?);
        read().map_err(|error| SessionError::Read {
            path: path.to_owned(),
            reason: error.to_string(),
        })
    }

    fn to_bytes(&self) -> Result<Vec<u8>, Box<dyn Error>> {
        let exact_dtype = DTYPES[self.precision as usize].1;
        let mut tensors = vec![
            (
                "tokens".to_owned(),
                TensorView::new(
                    Dtype::U32,
                    vec![self.tokens.len()],
                    bytemuck::cast_slice(&self.tokens),
                )?,
            ),
            (CHECKSUM.to_owned(), TensorView::new(Dtype::U8, vec![4], &[0; 4])?),
        ];
        let mut header = Header {
            version: VERSION,
            progress: self.progress,
            layers: Vec::new(),
            note: self.note.clone(),
        };
        for (index, Layer { layout, pages, words, exact }) in self.layers.iter().enumerate() {
            let [page_shape, exact_shape] = shapes(layout, pages.len());
            let views = [
                TensorView::new(Dtype::U32, page_shape, bytemuck::cast_slice(words))?,
                TensorView::new(exact_dtype, exact_shape, exact)?,
            ];
            tensors.extend(names(index).into_iter().zip(views));
            let HeadShape { kv_heads, key_dim, value_dim } = layout.shape();
            let (format, sliding_window) = (layout.format(), layout.sliding_window());
            header.layers.push(LayerHeader {
                format,
                kv_heads,
                key_dim,
                value_dim,
                sliding_window,
                variant: layout.variant(),
                first_page: pages.start,
            });
        }
        let metadata = [(HEADER.to_owned(), serde_json::to_string(&header)?)];
        let mut bytes = safetensors::serialize(tensors, Some(metadata.into()))?;
        let (content, checksum) = bytes.split_last_chunk_mut().expect("the checksum is there");
        *checksum = crc32fast::hash(content).to_le_bytes();
        Ok(bytes)
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self, Box<dyn Error>> {
        let (_, metadata) = SafeTensors::read_metadata(bytes).map_err(|error| {
            format!("it is cut short or damaged, or is not safetensors ({error})")
        })?;
        let header = metadata.metadata().as_ref().and_then(|all| all.get(HEADER));
        let header = header.ok_or("it is safetensors, but not a session")?;
        let version = serde_json::from_str::<serde_json::Value>(header)
            .ok()
            .and_then(|header| header["version"].as_u64());
        if let Some(version) = version.filter(|version| !(1..=VERSION).contains(version)) {
            return Err(format!(
                "it is of version {version}, and this release reads versions 1 to {VERSION}"
            )
            .into());
        }
        if bytes
            .split_last_chunk()
            .is_none_or(|(content, checksum)| crc32fast::hash(content).to_le_bytes() != *checksum)
        {
            return Err("it is damaged: its checksum does not match".into());
        }

        let (Header { progress, layers, note, .. }, file) =
            (serde_json::from_str(header)?, SafeTensors::deserialize(bytes)?);
        if progress.length > MAX_TOKENS || progress.spare > Format::SPARE_TOKENS {
            return Err(format!("no sequence can be at {progress:?}").into());
        }
        let tensor = |name: &str, dtype: Dtype, shape: Option<&[usize]>| {
            let view = file.tensor(name).map_err(|_| format!("it has no `{name}`"))?;
            let fits = view.dtype() == dtype && shape.is_none_or(|shape| view.shape() == shape);
            fits.then(|| view.data())
                .ok_or(format!("`{name}` is not of the type or shape that its header calls for"))
        };
        let exact_dtype = file.tensor(&names(0)[1]).map(|view| view.dtype()).ok();
        let (precision, exact_dtype) = DTYPES
            .into_iter()
            .find(|&(_, dtype)| Some(dtype) == exact_dtype)
            .ok_or("it has no exact tokens")?;
        let tokens = bytemuck::pod_collect_to_vec(tensor("tokens", Dtype::U32, None)?);
        let mut session = Self { tokens, note, progress, precision, layers: Vec::new() };
        for (index, layer) in layers.into_iter().enumerate() {
            let LayerHeader {
                format,
                kv_heads,
                key_dim,
                value_dim,
                sliding_window,
                variant,
                first_page,
            } = layer;
            let layout = Layout::new(format, HeadShape { kv_heads, key_dim, value_dim })?
                .with_sliding_window(sliding_window)?
                .with_variant(variant)?;
            let pages = first_page..layout.kept_pages(progress.length).end;
            let first_read = layout.first_needed(progress.length);
            let differs =
                |other: &Layer| Paging(other.layout) == Paging(layout) && other.pages != pages;
            if first_page > pages.end.min(first_read / layout.page_tokens())
                || session.layers.iter().any(differs)
            {
                return Err(format!("layer {index} lacks pages that it needs").into());
            }
            let shapes = if version == Some(1) { version_1::shapes } else { shapes };
            let (names, shapes) = (names(index), shapes(&layout, pages.len()));
            let mut words =
                bytemuck::pod_collect_to_vec(tensor(&names[0], Dtype::U32, Some(&shapes[0]))?);
            let mut exact = tensor(&names[1], exact_dtype, Some(&shapes[1]))?.to_vec();
            if version == Some(1) {
                // A cold run would give its keys a balance and corrections.
                session.progress.is_exact &= !format.protects_keys();
                words = version_1::pages(&layout, &words);
                exact = version_1::exact(&layout, precision, &exact);
            }
            session.layers.push(Layer { layout, pages, words, exact });
        }
        Ok(session)
    }
}
