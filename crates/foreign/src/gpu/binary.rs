//! A compiled kernel, and its file.

use crate::Error;
use cubecl::{Compiler, CubeKernel};
use cubecl_llvm::{PlironArtifact, PlironCompiler, PlironOptions};
use std::ffi::{CStr, CString};
use std::path::Path;
use std::{fs, io};

pub(super) struct Binary {
    pub entry: CString,
    pub shared_bytes: u32,
    /// PTX with its final zero, or a code object.
    pub image: Vec<u8>,
}

impl Binary {
    pub fn compile(
        kernel: &dyn CubeKernel,
        (mut compiler, options): (PlironCompiler, PlironOptions),
    ) -> Result<Self, Error> {
        let failure = |reason: String| Error::Compiler { kernel: kernel.name(), reason };
        let compiled = compiler.compile(kernel.define(), &options);
        #[allow(
            unreachable_patterns,
            reason = "the compiler's other targets come with its features"
        )]
        let (entry, shared_bytes, image) =
            match compiled.map_err(|error| failure(error.to_string()))? {
                #[cfg(feature = "cuda")]
                PlironArtifact::NvptxCode(code) => {
                    (code.entrypoint, code.shared_memory_size, bytemuck::cast_vec(code.ptx))
                }
                #[cfg(feature = "hip")]
                PlironArtifact::AmdGpuCode(code) => {
                    (code.entrypoint, code.shared_memory_size, code.code_object.to_vec())
                }
                _ => unreachable!("a driver names its own target"),
            };
        let entry = CString::new(entry).map_err(|error| failure(error.to_string()))?;
        Ok(Self { entry, shared_bytes: shared_bytes as u32, image })
    }

    /// A checksum, its shared bytes, its entry and its image.
    pub fn write(&self, file: &Path) -> io::Result<()> {
        let body = [&self.shared_bytes.to_le_bytes(), self.entry.as_bytes_with_nul(), &self.image]
            .concat();
        file.parent().map(fs::create_dir_all).transpose()?;
        turboquant_core::file::write_whole(
            file,
            [&crc32fast::hash(&body).to_le_bytes(), &*body].concat(),
        )
    }

    /// None if the file is absent or damaged.
    pub fn read(file: &Path) -> Option<Self> {
        let bytes = fs::read(file).ok()?;
        let is_whole =
            |&(sum, body): &(&[u8; 4], &[u8])| *sum == crc32fast::hash(body).to_le_bytes();
        let (shared_bytes, rest) =
            bytes.split_first_chunk().filter(is_whole)?.1.split_first_chunk()?;
        let entry = CStr::from_bytes_until_nul(rest).ok()?;
        let image = rest[entry.count_bytes() + 1..].to_vec();
        Some(Self { entry: entry.into(), shared_bytes: u32::from_le_bytes(*shared_bytes), image })
    }
}

#[test]
fn a_file_is_read_back_unless_it_is_damaged() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("new").join("kernel");
    Binary { entry: c"decode".into(), shared_bytes: 70_000, image: vec![0, 1, 0] }
        .write(&file)
        .unwrap();
    let Binary { entry, shared_bytes, image } = Binary::read(&file).unwrap();
    assert_eq!((&*entry, shared_bytes, &*image), (c"decode", 70_000, &[0, 1, 0][..]));
    let whole = fs::read(&file).unwrap();
    for length in 0..whole.len() {
        fs::write(&file, &whole[..length]).unwrap();
        assert!(Binary::read(&file).is_none(), "{length}");
    }
}
