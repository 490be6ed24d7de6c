//! Copying whole pages, or whole sequences' exact tokens, out of a buffer and into it.

use crate::common::cube_index;
use crate::host::tensor::whole;
use crate::{KernelError, Kernels};
use cubecl::prelude::*;
use cubecl::server::Handle;

const UNITS: usize = 256;

#[cube(launch_unchecked)]
fn copy_rows(
    source: &[u32],
    target: &mut [u32],
    ids: &[u32],
    row_words: usize,
    words: usize,
    gathers: u32,
) {
    let dense = cube_index() * UNITS + UNIT_POS as usize;
    if dense < words {
        let listed = ids[dense / row_words] as usize * row_words + dense % row_words;
        target[select(gathers == 1, dense, listed)] = source[select(gathers == 1, listed, dense)];
    }
}

/// Some rows of a buffer that is cut into equal ones.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    /// The buffer.
    pub buffer: &'a Handle,
    /// Their numbers.
    pub ids: &'a [u32],
    /// 32-bit words in each.
    pub words: usize,
}

impl Kernels {
    /// Copies them, one after another, to `target`.
    pub fn gather(&self, rows: Rows, target: &Handle) -> Result<(), KernelError> {
        self.copy_rows(rows, target, true)
    }

    /// Overwrites them with those that lie one after another in `source`.
    pub fn scatter(&self, rows: Rows, source: &Handle) -> Result<(), KernelError> {
        self.copy_rows(rows, source, false)
    }

    fn copy_rows(&self, rows: Rows, dense: &Handle, gathers: bool) -> Result<(), KernelError> {
        let Some(&last) = rows.ids.iter().max().filter(|_| rows.words > 0) else { return Ok(()) };
        for (count, buffer) in [(last as usize + 1, rows.buffer), (rows.ids.len(), dense)] {
            let (needed, available) = (
                self.buffer_bytes("the rows", &[count, rows.words], 4)? as u64,
                buffer.size_in_used(),
            );
            if needed > available || !buffer.offset_start.unwrap_or(0).is_multiple_of(4) {
                return Err(KernelError::Rows { needed, available });
            }
        }
        let (source, target) = if gathers { (rows.buffer, dense) } else { (dense, rows.buffer) };
        let words = rows.ids.len() * rows.words;
        // SAFETY: both buffers have just been found to hold every row.
        unsafe {
            copy_rows::launch_unchecked(
                &self.client,
                self.grid(words.div_ceil(UNITS)),
                CubeDim::new_1d(UNITS as u32),
                whole(source, 4),
                whole(target, 4),
                whole(&self.client.create_from_slice(bytemuck::cast_slice(rows.ids)), 4),
                rows.words,
                words,
                u32::from(gathers),
            );
        }
        Ok(())
    }
}
