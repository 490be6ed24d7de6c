//! The tensors that go into a captured step, and come out of it.

use crate::Error;
use crate::inputs::describe;
use crate::ops::KvOps;
use burn::backend::Dispatch;
use burn::tensor::{Int, Tensor};

/// What a [`CapturedStep`](crate::CapturedStep) or [`StepGraphs`](crate::StepGraphs) can take or return: a float or integer tensor, or
/// arrays and tuples of those.
pub trait StepTensors: Fixed {}

impl<T: Fixed> StepTensors for T {}

/// Tensors whose buffers a graph can hold. It is public only as the bound of [`StepTensors`].
pub trait Fixed: Clone {
    /// A copy that shares no buffer.
    fn duplicate(&self) -> Self;

    /// Whether `other` can overwrite these.
    fn check_like(&self, other: &Self) -> Result<(), Error>;

    /// The same buffers, with the contents of `source`.
    fn overwrite(self, source: &Self) -> Self;
}

macro_rules! fixed_tensor {
    ($tensor:ty, $duplicate:ident, $overwrite:ident) => {
        impl<const D: usize> Fixed for $tensor {
            fn duplicate(&self) -> Self {
                Self::from_dispatch(Dispatch::$duplicate(self.clone().into_dispatch()))
            }

            fn check_like(&self, other: &Self) -> Result<(), Error> {
                let kind = |tensor: &Self| (tensor.dims(), tensor.dtype(), tensor.device());
                if kind(self) == kind(other) {
                    return Ok(());
                }
                let [expected, given] = [self, other].map(kind).map(|(dims, dtype, device)| {
                    format!("{dims:?} in {} on {}", dtype.name(), describe(&device))
                });
                Err(Error::StepInput { expected, given })
            }

            fn overwrite(self, source: &Self) -> Self {
                let source = source.clone().into_dispatch();
                Self::from_dispatch(Dispatch::$overwrite(self.into_dispatch(), source))
            }
        }
    };
}

fixed_tensor!(Tensor<D>, duplicate_floats, overwrite_floats);
fixed_tensor!(Tensor<D, Int>, duplicate_ints, overwrite_ints);

impl<T: Fixed, const N: usize> Fixed for [T; N] {
    fn duplicate(&self) -> Self {
        self.each_ref().map(T::duplicate)
    }

    fn check_like(&self, other: &Self) -> Result<(), Error> {
        self.iter().zip(other).try_for_each(|(own, other)| own.check_like(other))
    }

    fn overwrite(self, source: &Self) -> Self {
        let mut sources = source.iter();
        self.map(|own| own.overwrite(sources.next().expect("the arrays are as long")))
    }
}

macro_rules! fixed_tuple {
    ($($part:ident $index:tt),+) => {
        impl<$($part: Fixed),+> Fixed for ($($part,)+) {
            fn duplicate(&self) -> Self {
                ($(self.$index.duplicate(),)+)
            }

            fn check_like(&self, other: &Self) -> Result<(), Error> {
                $(self.$index.check_like(&other.$index)?;)+
                Ok(())
            }

            fn overwrite(self, source: &Self) -> Self {
                ($(self.$index.overwrite(&source.$index),)+)
            }
        }
    };
}

fixed_tuple!(A 0, B 1);
fixed_tuple!(A 0, B 1, C 2);
