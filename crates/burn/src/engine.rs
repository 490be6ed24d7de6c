//! What does the work on a device, and what it can hold.

use crate::inputs::{Batch, describe, dtype_of, precision_of};
use crate::layer::SinkLogits;
use crate::{Error, PlanReport};
use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device};
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use turboquant_core::pool::Listing;
use turboquant_core::{Layout, Precision, Workload, cpu};

/// The way a cache's codes are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Routine {
    /// Threaded and vectorized, on the processor.
    Cpu,
    /// f32 arithmetic, on any GPU.
    Portable,
    /// Tensor cores fed from registers, on NVIDIA GPUs from Ampere on.
    RegisterMma,
    /// The same tensor cores, fed from shared memory, for long chunks of queries.
    StagedMma,
    /// Any other matrix cores, where a tuning profile has chosen them.
    Cooperative,
    /// burn's own operations, over a dense copy: see [`Mode::PreDequant`](crate::Mode::PreDequant).
    PreDequant,
}

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "cpu",
            Self::Portable => "portable",
            Self::RegisterMma => "register-mma",
            Self::StagedMma => "staged-mma",
            Self::Cooperative => "cooperative",
            Self::PreDequant => "pre-dequant",
        })
    }
}

pub(crate) enum Engine {
    Cpu(Box<cpu::Engine>),
    #[cfg(feature = "cube")]
    Gpu(Box<crate::gpu::GpuEngine>),
}

/// How one attention call is run.
#[derive(Clone, Debug)]
pub(crate) enum Plan {
    Cpu,
    #[cfg(feature = "cube")]
    Gpu(turboquant_kernels::AttentionPlan, Option<turboquant_kernels::SplitTable>),
}

/// The lengths and pages of some sequences of a shared pool, where the engine reads them.
pub(crate) enum Listed {
    Cpu {
        lengths: Vec<u32>,
    },
    #[cfg(feature = "cube")]
    Gpu {
        lengths: cubecl::server::Handle,
        table: cubecl::server::Handle,
    },
}

#[cfg_attr(not(feature = "cube"), allow(unused_variables, reason = "only a GPU has limits"))]
impl Engine {
    pub fn new(layout: Layout, profile: Option<&Path>, device: &Device) -> Result<Self, Error> {
        let refuse = |reason: &str| Error::UnsupportedDevice {
            device: describe(device),
            reason: reason.into(),
        };
        if device.is_autodiff() {
            return Err(refuse(
                "it has autodiff on, and the cache is for inference; use `without_autodiff()`",
            ));
        }
        #[allow(unreachable_patterns, reason = "burn has other backends if a user turns them on")]
        match device.as_dispatch() {
            DispatchDevice::Flex(_) => Ok(Self::Cpu(Box::new(cpu::Engine::new(layout)))),
            #[cfg(feature = "cube")]
            DispatchDevice::Cube(gpu) => {
                Ok(Self::Gpu(Box::new(crate::gpu::GpuEngine::new(layout, profile, gpu)?)))
            }
            _ => Err(refuse(
                "expected Flex, or a GPU whose feature (`wgpu`, `cuda`, `hip`) burn-turboquant has",
            )),
        }
    }

    pub fn routine(&self) -> Routine {
        match self {
            Self::Cpu(_) => Routine::Cpu,
            #[cfg(feature = "cube")]
            Self::Gpu(gpu) => gpu.routine,
        }
    }

    pub fn precision(&self, dtype: DType) -> Result<Precision, Error> {
        let supported: &[Precision] = match self {
            Self::Cpu(_) => &Precision::ALL,
            #[cfg(feature = "cube")]
            Self::Gpu(gpu) => &gpu.kernels.capabilities().precisions,
        };
        precision_of(dtype).filter(|precision| supported.contains(precision)).ok_or_else(|| {
            Error::UnsupportedDType {
                expected: supported.iter().copied().map(dtype_of).collect(),
                given: dtype,
            }
        })
    }

    /// The most pages of one pool. Its words must have 32-bit indices on every device, so that a
    /// cache can move between them.
    pub fn max_pool_pages(&self, layout: Layout) -> usize {
        match self {
            Self::Cpu(_) => u32::MAX as usize / layout.page_words(),
            #[cfg(feature = "cube")]
            Self::Gpu(gpu) => gpu.kernels.max_pool_pages(),
        }
    }

    pub fn check_storage(&self, batch: Batch, pages_per_sequence: usize) -> Result<(), Error> {
        match self {
            Self::Cpu(_) => Ok(()),
            #[cfg(feature = "cube")]
            Self::Gpu(gpu) => gpu.checked(gpu.kernels.check_cache(
                batch.sequences,
                pages_per_sequence,
                batch.precision,
            )),
        }
    }

    /// Whether there is the memory now for all of these buffers, of so many bytes each.
    pub fn check_memory(&self, device: &Device, buffers: &[usize]) -> Result<(), Error> {
        // Fusion may be holding back allocations, and releases too.
        device.flush().map_err(Error::device_failed)?;
        let needed = buffers.iter().copied().fold(0, usize::saturating_add);
        let is_there = match self {
            Self::Cpu(_) => turboquant_core::can_allocate(needed),
            #[cfg(feature = "cube")]
            Self::Gpu(gpu) => gpu.kernels.has_memory_for(buffers),
        };
        if is_there { Ok(()) } else { Err(Error::OutOfMemory { needed }) }
    }

    pub fn check_tensor(
        &self,
        what: &'static str,
        dims: [usize; 4],
        precision: Precision,
    ) -> Result<(), Error> {
        match self {
            Self::Cpu(_) => Ok(()),
            #[cfg(feature = "cube")]
            Self::Gpu(gpu) => gpu.checked(gpu.kernels.check_tensor(what, dims, precision)),
        }
    }

    pub fn sink_logits(&self, on_host: Arc<[f32]>) -> Result<SinkLogits, Error> {
        Ok(SinkLogits {
            #[cfg(feature = "cube")]
            on_gpu: match self {
                Self::Cpu(_) => None,
                Self::Gpu(gpu) => Some(gpu.upload_sink_logits(&on_host)?),
            },
            on_host,
        })
    }

    /// Whether a call can have a log-sum-exp.
    pub fn check_options(&self) -> Result<(), Error> {
        match self {
            Self::Cpu(_) => Ok(()),
            #[cfg(feature = "cube")]
            Self::Gpu(gpu) => gpu.checked(gpu.kernels.check_options()),
        }
    }

    pub fn list(&self, listing: &Listing, kv_heads: usize) -> Listed {
        let lengths =
            listing.lengths.iter().flat_map(|&length| std::iter::repeat_n(length as u32, kv_heads));
        match self {
            Self::Cpu(_) => Listed::Cpu { lengths: lengths.collect() },
            #[cfg(feature = "cube")]
            Self::Gpu(gpu) => {
                let homes = (0..listing.lengths.len() * kv_heads)
                    .map(|stream| listing.table.home(stream, kv_heads) as u32);
                let upload = |words: &[u32]| {
                    gpu.kernels.client().create_from_slice(bytemuck::cast_slice(words))
                };
                Listed::Gpu {
                    lengths: upload(&lengths.chain(homes).collect::<Vec<_>>()),
                    table: upload(listing.table.ids()),
                }
            }
        }
    }

    /// `contexts` are those of the sequences, if they may differ.
    pub fn plan(&self, workload: Workload, contexts: &[usize]) -> Result<Plan, Error> {
        match self {
            Self::Cpu(_) => Ok(Plan::Cpu),
            #[cfg(feature = "cube")]
            Self::Gpu(gpu) => gpu.plan(workload, contexts),
        }
    }

    pub fn report(&self, workload: Workload) -> Result<PlanReport, Error> {
        match self {
            Self::Cpu(_) => Ok(PlanReport::without_kernels(Routine::Cpu)),
            #[cfg(feature = "cube")]
            Self::Gpu(gpu) => gpu.choose(workload).map(|choice| PlanReport {
                routine: crate::gpu::routine_of(choice.plan),
                on_gpu: Some(choice),
            }),
        }
    }
}
