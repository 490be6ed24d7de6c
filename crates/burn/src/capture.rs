//! Recording a step once, and replaying it as the caches grow.

use crate::cache::Mark;
use crate::graph::{Recording, Repeatable};
use crate::{Error, QuantizedKv, StepTensors};
use burn::tensor::Device;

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

struct Pinned<'a, S: AsMut<[QuantizedKv]> + ?Sized>(&'a mut S);

impl<S: AsMut<[QuantizedKv]> + ?Sized> Drop for Pinned<'_, S> {
    fn drop(&mut self) {
        self.0.as_mut().iter_mut().for_each(QuantizedKv::unpin);
    }
}

struct Rehearsal<'a, 'b, S: AsMut<[QuantizedKv]> + ?Sized, I, O, E> {
    captured: &'b mut CapturedStep<'a, S, I, O, E>,
    marks: Vec<Mark>,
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
        let uses_host = pinned.0.as_mut().iter().any(|cache| !cache.routine().is_on_own_gpu());
        let (step, inputs) = (Box::new(step), example.duplicate());
        let mut captured = Self {
            pinned,
            step,
            device: device.clone(),
            max_tokens,
            growth: Vec::new(),
            inputs,
            recording: None,
        };

        let mut rehearsal = Rehearsal { captured: &mut captured, marks };
        rehearsal.rehearse(&device)?;
        if !uses_host {
            captured.recording = Recording::new(&mut rehearsal, &device)?;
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
        let Some(recording) = &self.recording else {
            return (self.step)(self.pinned.0, inputs.clone());
        };

        self.inputs = self.inputs.clone().overwrite(inputs);
        // SAFETY: this handle keeps alive all that the graph uses: the step and what it borrows,
        // the pinned caches, and its own inputs and outputs. Only the last three are written, and
        // only this thread can reach them.
        let outputs = unsafe { recording.replay(&self.device) }?;
        caches
            .iter_mut()
            .zip(&self.growth)
            .for_each(|(cache, &growth)| cache.count_replayed(growth));
        Ok(outputs)
    }

    /// Whether replays are of a graph, and not of the step itself.
    pub fn is_graph(&self) -> bool {
        self.recording.is_some()
    }

    /// The caches. Dropping the handle gives them back.
    pub fn caches(&self) -> &S {
        self.pinned.0
    }
}

impl<S, I, O, E> Repeatable for Rehearsal<'_, '_, S, I, O, E>
where
    S: AsMut<[QuantizedKv]> + ?Sized,
    I: StepTensors,
    O: StepTensors,
    E: From<Error>,
{
    type Outputs = O;
    type Error = E;

    fn run(&mut self) -> Result<O, E> {
        let CapturedStep { pinned, step, inputs, growth: known, .. } = &mut *self.captured;
        let outputs = step(pinned.0, inputs.clone())?;
        let caches = pinned.0.as_mut();
        let growth: Option<Vec<usize>> =
            caches.iter().zip(&self.marks).map(|(cache, mark)| cache.growth_since(mark)).collect();
        let Some(growth) = growth.filter(|_| caches.len() == self.marks.len()) else {
            return Err(Error::Capture { reason: "it resets or replaces a cache" }.into());
        };
        if !known.is_empty() && growth != *known {
            return Err(
                Error::Capture { reason: "it appends more in one run than in another" }.into()
            );
        }
        *known = growth;
        Ok(outputs)
    }

    fn undo(&mut self) {
        let caches = self.captured.pinned.0.as_mut().iter_mut();
        caches.zip(&self.marks).for_each(|(cache, mark)| cache.return_to(mark));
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
