//! Reading a model's tensors from safetensors files.

use super::read_json;
use crate::Error;
use burn::tensor::{DType, Device, Tensor, TensorData};
use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::Xxh3;

pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const SHARD_INDEX: &str = "model.safetensors.index.json";

pub(crate) trait Weights {
    /// The tensor of this name, flattened. It must have these dimensions.
    fn tensor(
        &mut self,
        name: &str,
        dims: &[usize],
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor<1>, Error>;

    /// Whether it has a tensor called `name` that is no copy of `original`.
    fn has_own(&self, _name: &str, _original: &str) -> bool {
        false
    }
}

/// The names of a folder's weight files.
pub(super) fn weight_files(folder: &Path) -> Result<BTreeSet<String>, Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    if folder.join(WEIGHTS).is_file() {
        return Ok([WEIGHTS.to_owned()].into());
    }
    let path = folder.join(SHARD_INDEX);
    let no_weights = || {
        Error::file(
            folder,
            format!("it has neither {WEIGHTS} nor {SHARD_INDEX}; weights must be safetensors"),
        )
    };
    let shards: BTreeSet<String> =
        read_json::<Index>(&path)?.ok_or_else(no_weights)?.weight_map.into_values().collect();
    match shards.iter().find(|shard| Path::new(shard).file_name() != Some(shard.as_ref())) {
        Some(shard) => {
            Err(Error::file(&path, format!("the shard `{shard}` is not a file of the same folder")))
        }
        None => Ok(shards),
    }
}

struct Shard {
    path: PathBuf,
    bytes: Mmap,
    data_start: usize,
    header: Metadata,
}

pub(crate) struct SafetensorsFiles {
    folder: PathBuf,
    shards: Vec<Shard>,
}

impl SafetensorsFiles {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let open = |name: String| {
            let path = folder.join(name);
            // SAFETY: the map lives only while the model loads, and checkpoints are not written to.
            let bytes = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
            let bytes = bytes.map_err(|error| Error::file(&path, error))?;
            let (header_bytes, header) = SafeTensors::read_metadata(&bytes).map_err(|error| {
                Error::file(&path, format!("it is not a whole safetensors file ({error})"))
            })?;
            Ok(Shard { path, bytes, data_start: size_of::<u64>() + header_bytes, header })
        };
        Ok(Self {
            folder: folder.to_owned(),
            shards: weight_files(folder)?.into_iter().map(open).collect::<Result<_, Error>>()?,
        })
    }

    /// Adds every tensor to `hash`, however they are divided among the files.
    pub fn hash_into(&self, hash: &mut Xxh3) {
        let names = self.shards.iter().flat_map(|shard| shard.header.tensors().into_keys());
        let digest = |name: &String| {
            let (_, info, bytes) = self.find(name).expect("a shard lists it");
            format!("{name} {} {:?} {}\n", info.dtype, info.shape, crc32fast::hash(bytes))
        };
        let digests: String = names.collect::<BTreeSet<_>>().par_iter().map(digest).collect();
        hash.update(digests.as_bytes());
    }

    fn find(&self, name: &str) -> Option<(&Shard, &TensorInfo, &[u8])> {
        let (shard, info) =
            self.shards.iter().find_map(|shard| Some((shard, shard.header.info(name)?)))?;
        let (start, end) = info.data_offsets;
        Some((shard, info, &shard.bytes[shard.data_start..][start..end]))
    }
}

impl Weights for SafetensorsFiles {
    fn has_own(&self, name: &str, original: &str) -> bool {
        let [own, original] = [name, original].map(|name| self.find(name).map(|(.., bytes)| bytes));
        own.is_some() && own != original
    }

    fn tensor(
        &mut self,
        name: &str,
        dims: &[usize],
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor<1>, Error> {
        let (shard, info, bytes) = (self.find(name))
            .ok_or_else(|| Error::file(&self.folder, format!("its weights have no `{name}`")))?;
        let refuse = |reason: String| Err(Error::file(&shard.path, reason));
        let stored = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => return refuse(format!("expected `{name}` in F32, F16 or BF16, got {other}")),
        };
        if info.shape != dims {
            return refuse(format!(
                "config.json calls for `{name}` of shape {dims:?}, got {:?}",
                info.shape
            ));
        }
        let data =
            TensorData::from_bytes_vec(bytes.to_vec(), [dims.iter().product::<usize>()], stored);
        Ok(Tensor::from_data(data, (device, dtype)))
    }
}
