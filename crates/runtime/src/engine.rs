//! The CPU and a GPU behind one way to plan a step.

use crate::cpu::CpuEngine;
use crate::{BucketSize, Error, Request};
use std::sync::Arc;
use turboquant_core::{Layout, Precision};
#[cfg(feature = "gpu")]
use {
    crate::gpu::{BucketPlan, GpuEngine, schedule},
    turboquant_kernels::DeviceStep,
};

/// What does the work of one layout on one device.
pub enum Engine {
    /// The processor.
    Cpu(Box<CpuEngine>),
    /// A GPU.
    #[cfg(feature = "gpu")]
    Gpu(Box<GpuEngine>),
    /// Another process's, which is sent each request and plans it there.
    Remote(Box<Layout>, Limits),
}

/// What a caller must know of an engine to check its own arguments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The types that tensors can have.
    pub precisions: Vec<Precision>,
    /// The most pages of one layer.
    pub max_pool_pages: usize,
    /// Whether a step can give its log-sum-exp.
    pub has_log_sum_exp: bool,
}

/// A step that is ready for every layer of its engine.
#[derive(Clone, Debug)]
pub enum Step {
    /// For [`CpuEngine::run`], or to send to a remote engine.
    Cpu(Arc<Request>),
    /// For the kernels' `run`.
    #[cfg(feature = "gpu")]
    Gpu(Arc<DeviceStep>),
}

/// A step whose launches serve any other of its bucket, so that a graph of it can replay as that one.
pub struct BucketStep {
    step: Step,
    #[cfg(feature = "gpu")]
    plan: Option<BucketPlan>,
}

impl BucketStep {
    /// The step that it now is.
    pub fn step(&self) -> Step {
        self.step.clone()
    }
}

#[cfg_attr(
    not(feature = "gpu"),
    allow(unused_variables, reason = "only a GPU has plans and limits")
)]
impl Engine {
    /// That of the processor.
    pub fn cpu(layout: Layout) -> Self {
        Self::Cpu(Box::new(CpuEngine::new(layout)))
    }

    /// Its layout.
    pub fn layout(&self) -> Layout {
        match self {
            Self::Cpu(cpu) => cpu.layout(),
            Self::Remote(layout, _) => **layout,
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.kernels.layout(),
        }
    }

    /// Plans a step, and uploads its descriptor.
    pub fn plan(&self, request: Request) -> Result<Step, Error> {
        match self {
            Self::Cpu(_) | Self::Remote(..) => Ok(Step::Cpu(request.into())),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => {
                let plan = gpu.checked(schedule(&gpu.kernels, &request, &gpu.planner))?;
                Ok(Step::Gpu(
                    gpu.checked(gpu.kernels.step(&request.sequences, &plan, None))?.into(),
                ))
            }
        }
    }

    /// The same for a graph.
    pub fn plan_in_bucket(&self, request: Request, size: BucketSize) -> Result<BucketStep, Error> {
        match self {
            Self::Cpu(_) | Self::Remote(..) => Ok(BucketStep {
                step: self.plan(request)?,
                #[cfg(feature = "gpu")]
                plan: None,
            }),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => {
                let kernels = &gpu.kernels;
                let plan = gpu.checked(BucketPlan::new(kernels, &gpu.planner, &request, size))?;
                let step = plan
                    .schedule(kernels, &request)
                    .and_then(|own| kernels.step(&request.sequences, &own, None));
                Ok(BucketStep { step: Step::Gpu(gpu.checked(step)?.into()), plan: Some(plan) })
            }
        }
    }

    /// Makes one of its own steps into `request`, in the same buffers. No launch of it may still be waiting on the host.
    pub fn replan(&self, bucket: &mut BucketStep, request: Request) -> Result<(), Error> {
        #[cfg(feature = "gpu")]
        if let (Self::Gpu(gpu), Step::Gpu(step), Some(plan)) = (self, &mut bucket.step, bucket.plan)
        {
            let plan = gpu.checked(plan.schedule(&gpu.kernels, &request))?;
            return gpu.checked(gpu.kernels.rewrite(
                Arc::make_mut(step),
                &request.sequences,
                &plan,
            ));
        }
        bucket.step = self.plan(request)?;
        Ok(())
    }

    /// The types that tensors can have.
    pub fn precisions(&self) -> &[Precision] {
        match self {
            Self::Cpu(_) => &Precision::ALL,
            Self::Remote(_, limits) => &limits.precisions,
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => &gpu.kernels.capabilities().precisions,
        }
    }

    /// The most pages of one layer. Its words must have 32-bit indices on every device, so that a cache can move
    /// between them.
    pub fn max_pool_pages(&self) -> usize {
        match self {
            Self::Cpu(_) => u32::MAX as usize / self.layout().page_words(),
            Self::Remote(_, limits) => limits.max_pool_pages,
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.kernels.max_pool_pages(),
        }
    }

    /// Whether a buffer can hold so many pages, and one so many slots.
    pub fn check_cache(
        &self,
        pages: usize,
        slots: usize,
        precision: Precision,
    ) -> Result<(), Error> {
        match self {
            Self::Cpu(_) | Self::Remote(..) => Ok(()),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => {
                gpu.checked(gpu.kernels.cache_bytes(pages, slots, precision)).map(drop)
            }
        }
    }

    /// Whether there is the memory now for all of these buffers, of so many bytes each. A remote engine must be asked.
    pub fn has_memory_for(&self, buffers: &[usize]) -> bool {
        match self {
            Self::Cpu(_) => turboquant_core::can_allocate(
                buffers.iter().copied().fold(0, usize::saturating_add),
            ),
            Self::Remote(..) => true,
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.has_memory_for(buffers),
        }
    }

    /// Whether a buffer can hold a contiguous tensor.
    pub fn check_tensor(
        &self,
        what: &'static str,
        dims: [usize; 4],
        precision: Precision,
    ) -> Result<(), Error> {
        match self {
            Self::Cpu(_) | Self::Remote(..) => Ok(()),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.checked(gpu.kernels.check_tensor(what, dims, precision)),
        }
    }

    /// Whether a step can give its log-sum-exp.
    pub fn check_log_sum_exp(&self) -> Result<(), Error> {
        match self {
            Self::Remote(_, Limits { has_log_sum_exp: false, .. }) => Err(Error::Unsupported {
                device: "the worker's device".into(),
                reason: "it cannot bind the buffers of a partial result".into(),
            }),
            Self::Cpu(_) | Self::Remote(..) => Ok(()),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.checked(gpu.kernels.check_options()),
        }
    }
}
