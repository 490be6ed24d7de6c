//! A cache's memory on the device.

use super::tensor::whole;
use crate::common::tokens::PagesLaunch;
use crate::{KernelError, Kernels};
use cubecl::server::Handle;
use turboquant_core::{Layout, MAX_TOKENS, PageTable, Precision};

/// The four buffers of a cache. [`Layout`] describes the first two.
#[derive(Clone, Debug)]
pub struct CacheHandles {
    /// The page pool.
    pub pool: Handle,
    /// The exact tokens.
    pub exact: Handle,
    /// Tokens stored, `[sequences, kv_heads]` of `u32`. With one for each head, the cube that
    /// stores a head can count its tokens without racing another. If the table
    /// [is listed](PageTable::is_listed), no kernel writes them, and each stream's
    /// [home](PageTable::home) follows them.
    pub lengths: Handle,
    /// A [`PageTable`]'s ids.
    pub table: Handle,
}

/// A cache on the device, which [`Kernels`] updates in place.
#[derive(Debug)]
pub struct DeviceCache {
    handles: CacheHandles,
    layout: Layout,
    precision: Precision,
    sequences: usize,
    pages_per_sequence: usize,
    is_listed: bool,
}

impl DeviceCache {
    /// An empty cache with the pages of `table`, whose exact tokens are kept in `precision`.
    ///
    /// # Errors
    /// If the device lacks that precision, or has no buffer large enough.
    pub fn new(
        kernels: &Kernels,
        table: &PageTable,
        precision: Precision,
    ) -> Result<Self, KernelError> {
        if table.is_listed() {
            return Err(KernelError::ForeignCache);
        }
        kernels.check_cache(table.sequences(), table.pages_per_sequence(), precision)?;
        let (client, layout) = (kernels.client(), kernels.layout());
        let streams = table.sequences() * layout.kv_heads();
        let handles = CacheHandles {
            pool: client.empty(4 * table.pool_pages() * layout.page_words()),
            exact: client.empty(streams * layout.exact_elements_per_head() * precision.bytes()),
            lengths: client.create_from_slice(&vec![0; 4 * streams]),
            table: client.create_from_slice(bytemuck::cast_slice(table.ids())),
        };
        // SAFETY: they were just made to fit.
        Ok(unsafe { Self::from_handles(handles, layout, table, precision) })
    }

    /// A cache in buffers that something else, such as a tensor library, has allocated.
    ///
    /// # Safety
    /// The buffers are distinct, and of the sizes that [`new`](Self::new) gives them, which
    /// [`Kernels::check_cache`] has accepted. `handles.table` holds `table`'s ids, and no length is
    /// above the capacity. For a listed table, the exact tokens have every slot that it names.
    pub unsafe fn from_handles(
        handles: CacheHandles,
        layout: Layout,
        table: &PageTable,
        precision: Precision,
    ) -> Self {
        let (sequences, pages_per_sequence) = (table.sequences(), table.pages_per_sequence());
        Self {
            handles,
            layout,
            precision,
            sequences,
            pages_per_sequence,
            is_listed: table.is_listed(),
        }
    }

    /// Its pages. Any bytes are safe there.
    pub fn pool(&self) -> &Handle {
        &self.handles.pool
    }

    /// Kernels trust the page ids and the lengths, so no caller may reach those buffers.
    pub(crate) fn handles(&self) -> &CacheHandles {
        &self.handles
    }

    /// Its layout.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The type of its exact tokens, and of every tensor used with it.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Its number of sequences.
    pub fn sequences(&self) -> usize {
        self.sequences
    }

    /// Tokens that each sequence has room for. Under a sliding window its pages are a ring, and the caller
    /// sees to it that they [hold](Layout::held_tokens) each chunk.
    pub fn capacity(&self) -> usize {
        let paged = self.pages_per_sequence * self.layout.page_tokens();
        self.layout.sliding_window().map_or(paged, |_| MAX_TOKENS)
    }

    /// The word of the lengths at which the homes start, or zero if they are not listed.
    pub(crate) fn homes(&self) -> usize {
        if self.is_listed { self.streams() } else { 0 }
    }

    pub(crate) fn streams(&self) -> usize {
        self.sequences * self.layout.kv_heads()
    }

    pub(crate) fn pages_argument(&self) -> PagesLaunch {
        PagesLaunch::new(whole(&self.handles.table, 4), self.pages_per_sequence)
    }
}
