//! Recording a step once, and replaying it as the caches grow.

pub(crate) mod tensors;

pub use tensors::StepTensors;

use crate::cache::Mark;
use crate::{Error, QuantizedKv, Routine};
use burn::backend::{Backend, BackendGraph, Dispatch};
use burn::tensor::Device;

/// Runs before the recorded one. Fusion allocates differently until its plans have settled, and
/// recording may allocate nothing new.
const WARM_UP_RUNS: usize = 3;

type Step<'a, S, I, O, E> = Box<dyn Fn(&mut S, I) -> Result<O, E> + 'a>;

/// A step of a model, recorded as a graph so that a replay costs the host one launch.
///
/// `S` holds the caches: a [`QuantizedKv`], several, or a type of the model's own. The handle borrows
/// them, so their memory cannot move under the graph, and keeps their lengths in step with the
/// device. Where there are no graphs, as on the CPU, a replay runs the step itself.
///
/// A replay runs none of the step's host code. Whatever changes between steps must therefore be an
/// input or be in the caches: take positions from [`QuantizedKv::len_on_device`], not from `len`.
///
/// ```
/// use burn::tensor::{Device, Distribution, Tensor};
/// use burn_turboquant::{CapturedStep, QuantizedKvConfig};
///
/// let device = Device::flex();
/// let random = |tokens| Tensor::<4>::random([1, 2, tokens, 64], Distribution::Default, &device);
/// let mut kv = QuantizedKvConfig::new(2, 64).init(&device)?;
/// kv.append(random(100), random(100))?;
///
/// let token = || [random(1), random(1), random(1)];
/// let mut step = CapturedStep::new(&mut kv, 4096, &token(), |kv, [q, k, v]| kv.forward(q, k, v))?;
/// for _ in 0..10 {
///     let output = step.replay(&token())?;
///     assert_eq!(output.dims(), [1, 2, 1, 64]);
/// }
/// assert_eq!(step.caches().len(), 110);
/// # Ok::<(), burn_turboquant::Error>(())
/// ```
pub struct CapturedStep<'a, S: AsMut<[QuantizedKv]> + ?Sized, I, O, E = Error> {
    pinned: Pinned<'a, S>,
    /// It keeps alive the tensors that the graph reads. It is also not `Send`, which keeps every
    /// replay on the stream that recorded.
    step: Step<'a, S, I, O, E>,
    device: Device,
    max_tokens: usize,
    /// Tokens that a step appends to each cache.
    growth: Vec<usize>,
    inputs: I,
    recording: Option<Recording<O>>,
}

struct Recording<O> {
    graph: BackendGraph<Dispatch>,
    outputs: O,
}

struct Pinned<'a, S: AsMut<[QuantizedKv]> + ?Sized>(&'a mut S);

impl<S: AsMut<[QuantizedKv]> + ?Sized> Drop for Pinned<'_, S> {
    fn drop(&mut self) {
        self.0.as_mut().iter_mut().for_each(QuantizedKv::unpin);
    }
}

impl<'a, S, I, O, E> CapturedStep<'a, S, I, O, E>
where
    S: AsMut<[QuantizedKv]> + ?Sized,
    I: StepTensors,
    O: StepTensors,
    E: From<Error>,
{
    /// Reserves `max_tokens` per sequence in each cache, and records `step` on inputs like
    /// `example`. That runs it a few times, but leaves the caches with the tokens that they had.
    /// No other thread may use the device meanwhile: on CUDA its call would fail.
    ///
    /// # Errors
    /// If a cache is empty or cannot hold `max_tokens`, if the caches are on several devices, or if
    /// `step` fails, resets or replaces a cache, or appends more in one run than in another.
    pub fn new(
        caches: &'a mut S,
        max_tokens: usize,
        example: &I,
        step: impl Fn(&mut S, I) -> Result<O, E> + 'a,
    ) -> Result<Self, E> {
        let pinned = Pinned(caches);
        let device = common_device(pinned.0.as_mut())?;
        let pin = |cache: &mut QuantizedKv| cache.pin(max_tokens);
        let marks = pinned.0.as_mut().iter_mut().map(pin).collect::<Result<Vec<_>, _>>()?;
        let (step, inputs) = (Box::new(step), example.duplicate());
        let mut captured =
            Self { pinned, step, device, max_tokens, growth: Vec::new(), inputs, recording: None };

        // Most faults show here, before the device's allocator is involved.
        captured.rehearse(&marks)?;
        let uses_host =
            |cache: &QuantizedKv| matches!(cache.routine(), Routine::Cpu | Routine::PreDequant);
        if !captured.pinned.0.as_mut().iter().any(uses_host) {
            captured.record(&marks)?;
        }
        Ok(captured)
    }

    /// Runs the step on `inputs`. The outputs are copies, which later replays leave alone.
    ///
    /// # Errors
    /// If the inputs differ from the example in shape, dtype or device, or the step would pass
    /// `max_tokens`. Nothing has changed then.
    pub fn replay(&mut self, inputs: &I) -> Result<O, E> {
        self.inputs.check_like(inputs)?;
        let caches = self.pinned.0.as_mut();
        let lengths = caches.iter().zip(&self.growth).map(|(cache, growth)| cache.len() + growth);
        if let Some(needed) = lengths.max().filter(|&needed| needed > self.max_tokens) {
            return Err(Error::Budget { needed, available: self.max_tokens }.into());
        }
        let Some(Recording { graph, outputs }) = &self.recording else {
            return (self.step)(self.pinned.0, inputs.clone());
        };

        self.inputs = self.inputs.clone().overwrite(inputs);
        // SAFETY: this handle keeps alive all that the graph uses: the step and what it borrows,
        // the pinned caches, and its own inputs and outputs. Only the last three are written, and
        // only this thread can reach them.
        unsafe { Dispatch::graph_replay(self.device.as_dispatch(), graph) }
            .map_err(Error::device_failed)?;
        caches
            .iter_mut()
            .zip(&self.growth)
            .for_each(|(cache, &growth)| cache.count_replayed(growth));
        Ok(outputs.duplicate())
    }

    /// Whether replays are of a graph, and not of the step itself.
    pub fn is_graph(&self) -> bool {
        self.recording.is_some()
    }

    /// The caches. Dropping the handle gives them back.
    pub fn caches(&self) -> &S {
        self.pinned.0
    }

    fn record(&mut self, marks: &[Mark]) -> Result<(), E> {
        let device = self.device.as_dispatch().clone();
        if Dispatch::graph_prepare(&device).is_err() {
            return Ok(());
        }
        let warmed = (0..WARM_UP_RUNS).try_for_each(|_| self.rehearse(marks));
        if Dispatch::graph_start_capture(&device).is_err() {
            return warmed;
        }
        // Only stopping returns the stream to normal, so it happens whatever has failed.
        let outputs = warmed.and_then(|()| self.run(marks));
        let graph = Dispatch::graph_stop_capture(&device);
        self.undo(marks);
        let outputs = outputs?;
        self.recording = graph.ok().map(|graph| Recording { graph, outputs });
        Ok(())
    }

    fn rehearse(&mut self, marks: &[Mark]) -> Result<(), E> {
        // Fusion skips work whose result is dropped first.
        let outputs = self.run(marks);
        let finished = self.device.sync();
        self.undo(marks);
        outputs?;
        Ok(finished.map_err(Error::device_failed)?)
    }

    fn run(&mut self, marks: &[Mark]) -> Result<O, E> {
        let outputs = (self.step)(self.pinned.0, self.inputs.clone())?;
        let caches = self.pinned.0.as_mut();
        let growth: Option<Vec<usize>> =
            caches.iter().zip(marks).map(|(cache, mark)| cache.growth_since(mark)).collect();
        let Some(growth) = growth.filter(|_| caches.len() == marks.len()) else {
            return Err(Error::Capture { reason: "it resets or replaces a cache" }.into());
        };
        if !self.growth.is_empty() && growth != self.growth {
            return Err(
                Error::Capture { reason: "it appends more in one run than in another" }.into()
            );
        }
        self.growth = growth;
        Ok(outputs)
    }

    fn undo(&mut self, marks: &[Mark]) {
        self.pinned
            .0
            .as_mut()
            .iter_mut()
            .zip(marks)
            .for_each(|(cache, mark)| cache.return_to(mark));
    }
}

fn common_device(caches: &[QuantizedKv]) -> Result<Device, Error> {
    match caches {
        [] => Err(Error::Capture { reason: "it has no caches" }),
        [first, rest @ ..] if rest.iter().all(|cache| cache.device() == first.device()) => {
            Ok(first.device().clone())
        }
        _ => Err(Error::Capture { reason: "its caches are on several devices" }),
    }
}
