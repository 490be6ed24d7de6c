//! Running one call.

use crate::failure::{Failure, guarded, invalid};
use crate::layout::Layout;
use crate::tensors::{address, buffer, precision_of, view};
use pyo3::prelude::*;
use std::path::PathBuf;
use turboquant_core::{Side, SparseValues};
use turboquant_foreign::{Action, Call, Place, Role, Settings};
use turboquant_runtime::Softmax;

const ROLES: [Role; 6] =
    [Role::Queries, Role::Keys, Role::Values, Role::SinkLogits, Role::Output, Role::LogSumExp];

#[pyclass(frozen)]
pub struct Layer {
    inner: turboquant_foreign::Layer,
    /// torch's.
    device: Py<PyAny>,
}

#[pymethods]
impl Layer {
    /// `build` names this library, whose compiled kernels no other may use.
    #[new]
    fn new(
        layout: &Layout,
        softmax: (f32, Option<f32>, Option<f32>),
        profile: Option<PathBuf>,
        device: Bound<PyAny>,
        is_hip: bool,
        build: &str,
    ) -> PyResult<Self> {
        guarded(|| {
            let index = device.getattr("index")?.extract::<Option<usize>>()?.unwrap_or(0);
            let place = match &*device.getattr("type")?.extract::<String>()? {
                "cpu" => Place::Cpu,
                "cuda" if is_hip => Place::Hip(index),
                "cuda" => Place::Cuda(index),
                _ => {
                    return Err(
                        invalid(format!("expected a cpu or cuda device, got {device}")).into()
                    );
                }
            };
            let (scale, soft_cap, threshold) = softmax;
            let sparse_values = threshold.map(SparseValues::new).transpose().map_err(invalid)?;
            let settings = Settings {
                layout: layout.tier,
                softmax: Softmax { soft_cap, sparse_values, ..Softmax::new(scale) },
                profile,
                kernel_folder: dirs::cache_dir()
                    .map(|folder| folder.join("turboquant/kernels").join(build)),
            };
            Ok(Self {
                inner: turboquant_foreign::Layer::new(settings, place)?,
                device: device.unbind(),
            })
        })
    }

    /// `tensors` are in the order of their roles, and `allocate` gives a tensor of so many bytes.
    #[allow(clippy::too_many_arguments, reason = "they are those of a call")]
    fn run(
        &self,
        action: &str,
        memory: [Bound<PyAny>; 3],
        tensors: [Option<Bound<PyAny>>; 6],
        starts: Vec<usize>,
        contexts: Vec<usize>,
        spans: Vec<usize>,
        stream: usize,
        allocate: Bound<PyAny>,
    ) -> PyResult<()> {
        guarded(|| {
            let (py, [pages, exact, counts]) = (allocate.py(), &memory);
            let device = self.device.bind(py);
            let mut call = Call {
                action: action_named(action)?,
                memory: [buffer(pages, device)?, buffer(exact, device)?, buffer(counts, device)?],
                precision: precision_of(exact)?,
                tensors: [None; 6],
                starts,
                contexts,
                spans: spans.as_chunks().0.to_vec(),
            };
            for (role, tensor) in ROLES.into_iter().zip(&tensors) {
                call.tensors[role as usize] =
                    tensor.as_ref().map(|own| view(role, own, device)).transpose()?;
            }
            // It goes back to torch once the launches are queued, which is safe on their stream.
            let (allocate, mut held) = (allocate.as_unbound(), None);
            let scratch = |bytes| {
                Python::attach(|py| address(held.insert(allocate.call1(py, (bytes,))?).bind(py)))
                    .map_err(Failure::from)
            };
            // SAFETY: each address is that of a live tensor of the layer's device, with the tensor's own extent.
            py.detach(|| unsafe { self.inner.run(&call, stream, scratch) })
        })
    }
}

fn action_named(name: &str) -> PyResult<Action> {
    match name {
        "append" => Ok(Action::Append),
        "forward" => Ok(Action::Forward),
        "reread" => Ok(Action::Reread),
        "attend" => Ok(Action::Attend { keeps_queries: false }),
        "attend and keep" => Ok(Action::Attend { keeps_queries: true }),
        "keys" => Ok(Action::Dequantize(Side::Keys)),
        "values" => Ok(Action::Dequantize(Side::Values)),
        _ => Err(invalid(format!("there is no action `{name}`"))),
    }
}
