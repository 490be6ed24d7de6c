//! The CPU engine as a subject of the cases.

use crate::steps::{Inputs, Layer, Steps};
use crate::{Cache, Failure, HostTensor, Setup, Subject, Tolerance};
use half::{bf16, f16};
use turboquant_core::{Element, Precision, Side};
use turboquant_runtime::cpu::{CpuEngine, Memory, Tensors, View};
use turboquant_runtime::{Request, Softmax};

/// The CPU engine.
#[derive(Clone, Copy, Debug)]
pub struct CpuSubject;

impl Subject for CpuSubject {
    fn open(&self, setup: &Setup) -> Result<Box<dyn Cache>, Failure> {
        Ok(match setup.precision {
            Precision::F32 => Box::new(Steps::new(CpuLayer::<f32>::new(setup), setup)),
            Precision::F16 => Box::new(Steps::new(CpuLayer::<f16>::new(setup), setup)),
            Precision::Bf16 => Box::new(Steps::new(CpuLayer::<bf16>::new(setup), setup)),
        })
    }

    fn tolerance(&self) -> Tolerance {
        Tolerance::Single
    }
}

struct CpuLayer<E> {
    engine: CpuEngine,
    pages: Vec<u32>,
    exact: Vec<E>,
}

impl<E: Element> CpuLayer<E> {
    fn new(Setup { layout, table, .. }: &Setup) -> Self {
        let mut exact =
            vec![
                E::zeroed();
                table.sequences() * layout.kv_heads() * layout.exact_elements_per_head()
            ];
        bytemuck::cast_slice_mut::<E, u8>(&mut exact).fill(0xff);
        Self {
            engine: CpuEngine::new(*layout),
            pages: vec![u32::MAX; table.pool_pages() * layout.page_words()],
            exact,
        }
    }
}

fn narrow<E: Element>(tensor: &HostTensor) -> View<Vec<E>> {
    View::new(tensor.data().iter().copied().map(E::narrow).collect(), tensor.dims())
}

fn unwritten<E: Element>(dims: [usize; 4]) -> View<Vec<E>> {
    View::new(vec![E::narrow(f32::NAN); dims.iter().product()], dims)
}

fn widen<E: Element>(view: View<Vec<E>>) -> HostTensor {
    HostTensor::new(view.dims, view.data.into_iter().map(E::widen).collect())
}

fn borrow<E>(view: &View<Vec<E>>) -> View<&[E]> {
    View::new(&view.data, view.dims)
}

fn borrow_mut<E>(view: &mut View<Vec<E>>) -> View<&mut [E]> {
    View::new(&mut view.data, view.dims)
}

impl<E: Element> Layer for CpuLayer<E> {
    fn run(
        &mut self,
        request: Request,
        inputs: Inputs,
        softmax: &Softmax,
    ) -> Result<Option<HostTensor>, Failure> {
        let queries = inputs.queries.as_ref().map(narrow::<E>);
        let chunk = inputs.chunk.map(|sides| sides.each_ref().map(narrow::<E>));
        let mut output = request.operation.queries(1).and(queries.as_ref()).map(
            |&View { dims: [rows, heads, tokens, _], .. }| {
                unwritten([rows, heads, tokens, self.engine.layout().values().dim])
            },
        );
        let tensors = Tensors {
            queries: queries.as_ref().map(borrow),
            chunk: chunk.as_ref().map(|sides| sides.each_ref().map(borrow)),
            output: output.as_mut().map(borrow_mut),
            log_sum_exp: None,
        };
        self.engine.run(
            &request,
            Memory { pages: &mut self.pages, exact: &mut self.exact },
            tensors,
            softmax,
        );
        Ok(output.map(widen))
    }

    fn dequantize(
        &mut self,
        request: Request,
        side: Side,
        dims: [usize; 4],
    ) -> Result<HostTensor, Failure> {
        let (mut output, memory) =
            (unwritten(dims), Memory { pages: &mut self.pages, exact: &mut self.exact });
        self.engine.dequantize(&request, memory, side, 0, borrow_mut(&mut output));
        Ok(widen(output))
    }

    fn pages(&mut self) -> Result<Vec<u32>, Failure> {
        Ok(self.pages.clone())
    }

    fn exact(&mut self) -> Result<Vec<f32>, Failure> {
        Ok(self.exact.iter().copied().map(E::widen).collect())
    }
}
