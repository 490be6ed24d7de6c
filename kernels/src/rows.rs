//! Copying whole pages, or whole sequences' exact tokens, out of a buffer and into it.

use crate::KernelError;
use crate::common::{cube_index, whole};
use crate::launcher::Launcher;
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
        let strewn = ids[dense / row_words] as usize * row_words + dense % row_words;
        target[select(gathers == 1, dense, strewn)] = source[select(gathers == 1, strewn, dense)];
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

/// Copies them to or from `dense`, where they lie one after another.
pub(crate) fn copy(
    launcher: &Launcher,
    rows: Rows,
    dense: &Handle,
    gathers: bool,
) -> Result<(), KernelError> {
    let Some(&last) = rows.ids.iter().max().filter(|_| rows.words > 0) else { return Ok(()) };
    check(launcher, rows.buffer, last as usize + 1, rows.words)?;
    check(launcher, dense, rows.ids.len(), rows.words)?;
    let (source, target) = if gathers { (rows.buffer, dense) } else { (dense, rows.buffer) };
    let words = rows.ids.len() * rows.words;
    // SAFETY: both buffers have just been found to hold every row.
    unsafe {
        copy_rows::launch_unchecked(
            &launcher.client,
            launcher.grid(words.div_ceil(UNITS)),
            CubeDim::new_1d(UNITS as u32),
            whole(source, 4),
            whole(target, 4),
            whole(&launcher.client.create_from_slice(bytemuck::cast_slice(rows.ids)), 4),
            rows.words,
            words,
            u32::from(gathers),
        );
    }
    Ok(())
}

#[cube(launch_unchecked)]
fn read_word(source: &[u32], target: &mut [u32], word: usize) {
    target[0] = source[word];
}

pub(crate) fn copy_word(
    launcher: &Launcher,
    source: &Handle,
    word: usize,
    target: &Handle,
) -> Result<(), KernelError> {
    check(launcher, source, word + 1, 1)?;
    check(launcher, target, 1, 1)?;
    // SAFETY: both have just been found to hold their word.
    unsafe {
        read_word::launch_unchecked(
            &launcher.client,
            launcher.grid(1),
            CubeDim::new_1d(1),
            whole(source, 4),
            whole(target, 4),
            word,
        )
    };
    Ok(())
}

fn check(
    launcher: &Launcher,
    buffer: &Handle,
    rows: usize,
    words: usize,
) -> Result<(), KernelError> {
    let (needed, available) =
        (launcher.buffer_bytes("the rows", &[rows, words], 4)? as u64, buffer.size_in_used());
    let is_aligned = buffer.offset_start.unwrap_or(0).is_multiple_of(4);
    if needed <= available && is_aligned {
        Ok(())
    } else {
        Err(KernelError::Rows { needed, available })
    }
}
