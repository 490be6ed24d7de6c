//! Replaying a pool's steps from graphs.

use super::drafts::Drafted;
use super::step::{BucketSteps, Step};
use crate::graph::{Recording, Repeatable};
use crate::{Error, StepTensors};
use std::sync::Arc;
use turboquant_runtime::BucketSize;

type Forward<'a, I, O, E> = Box<dyn Fn(&mut Step, I) -> Result<O, E> + 'a>;

/// A model's pass over a [`KvPool`](crate::KvPool), recorded as a graph for each size of step that it meets.
///
/// A graph replays for any sequences as they join, leave, fork and grow. [Pad](Step::pad_to) steps to a few sizes, so
/// that there are few. A step in which a sequence gets more than 16 tokens that are not drafts runs the pass itself, as all do on the CPU.
///
/// A replay runs none of the pass's host code, so whatever changes between steps must be an input.
///
/// ```
/// use burn::tensor::{Device, Distribution, Tensor};
/// use burn_turboquant::{KvPoolConfig, QuantizedKvConfig, StepGraphs};
///
/// let device = Device::flex();
/// let mut pool = KvPoolConfig::of_tokens([QuantizedKvConfig::new(2, 64)], 4096).init(&device)?;
/// let mut graphs = StepGraphs::new(|step, [q, k, v]: [Tensor<3>; 3]| step.forward(0, q, k, v));
///
/// let mut batch = Vec::new();
/// for _ in 0..4 {
///     batch.push((pool.open()?, 1));
///     let mut step = pool.step(&batch)?;
///     step.pad_to(4)?;
///     let inputs = [(); 3].map(|()| Tensor::random([4, 2, 64], Distribution::Default, &device));
///     assert_eq!(graphs.run(step, &inputs)?.dims(), [4, 2, 64]);
/// }
/// assert_eq!(pool.len(batch[0].0)?, 4);
/// # Ok::<(), burn_turboquant::Error>(())
/// ```
pub struct StepGraphs<'a, I, O, E = Error> {
    /// It keeps alive the tensors that the graphs read. It is also not `Send`, which keeps every replay on the stream
    /// that recorded.
    forward: Forward<'a, I, O, E>,
    /// That of the pool whose memory they hold.
    pool: Arc<()>,
    buckets: Vec<Bucket<I, O>>,
}

struct Bucket<I, O> {
    size: BucketSize,
    inputs: I,
    steps: BucketSteps,
    /// `None` if the device could not record it.
    recording: Option<Recording<(O, Drafted)>>,
}

impl<'a, I: StepTensors, O: StepTensors, E: From<Error>> StepGraphs<'a, I, O, E> {
    /// `forward` runs every layer of a step, on packed tensors.
    pub fn new(forward: impl Fn(&mut Step, I) -> Result<O, E> + 'a) -> Self {
        Self { forward: Box::new(forward), pool: Arc::new(()), buckets: Vec::new() }
    }

    /// Runs a step on `inputs`, and finishes it. The first of each size is recorded, and no other thread may use the
    /// device meanwhile. The outputs are copies, which later steps leave alone.
    ///
    /// # Errors
    /// Those of the pass, or if it leaves out a layer. The step's tokens have then been taken back.
    pub fn run(&mut self, mut step: Step, inputs: &I) -> Result<O, E> {
        let device = step.pool.device.clone();
        if let Some(bucket) = self.bucket(&mut step, inputs)?
            && let Some(recording) = &bucket.recording
            && step.take_over(&mut bucket.steps).is_ok()
        {
            bucket.inputs = bucket.inputs.clone().overwrite(inputs);
            // SAFETY: the pass and what it borrows are alive, as are the bucket's inputs and descriptors. The step borrows
            // the pool that was recorded, whose buffers never move, and which has its pages and slots.
            let (outputs, drafted) = unsafe { recording.replay(&device) }?;
            step.drafted = drafted;
            step.count();
            return Ok(outputs);
        }
        let outputs = (self.forward)(&mut step, inputs.clone())?;
        Ok(step.finish().map(|()| outputs)?)
    }

    /// How many graphs it has recorded.
    pub fn recorded(&self) -> usize {
        self.buckets.iter().filter(|bucket| bucket.recording.is_some()).count()
    }

    fn bucket(&mut self, step: &mut Step, inputs: &I) -> Result<Option<&mut Bucket<I, O>>, E> {
        let is_on_gpu = step.pool.routine(0)?.is_on_own_gpu();
        let Some(size) = step.bucket().filter(|_| is_on_gpu && step.is_untouched()) else {
            return Ok(None);
        };
        if !Arc::ptr_eq(&self.pool, &step.pool.identity) {
            (self.pool, self.buckets) = (step.pool.identity.clone(), Vec::new());
        }
        let suits =
            |bucket: &Bucket<I, O>| bucket.size == size && bucket.inputs.check_like(inputs).is_ok();
        if let Some(index) = self.buckets.iter().position(suits) {
            return Ok(self.buckets.get_mut(index));
        }

        let (inputs, device) = (inputs.duplicate(), step.pool.device.clone());
        step.start_rehearsing();
        let mut rehearsal = Rehearsal { forward: &self.forward, step, inputs: &inputs };
        // A pass that no graph can hold still runs by itself, which shows any fault that is its own.
        let recording = rehearsal
            .rehearse(&device)
            .and_then(|()| Recording::new(&mut rehearsal, &device))
            .unwrap_or(None);
        let steps = step.rehearsal.take().unwrap_or_default();
        self.buckets.push(Bucket { size, inputs, steps, recording });
        Ok(self.buckets.last_mut())
    }
}

struct Rehearsal<'a, 'b, 'c, I, O, E> {
    forward: &'b Forward<'a, I, O, E>,
    step: &'b mut Step<'c>,
    inputs: &'b I,
}

impl<I: StepTensors, O: StepTensors, E: From<Error>> Repeatable for Rehearsal<'_, '_, '_, I, O, E> {
    type Outputs = (O, Drafted);
    type Error = E;

    fn run(&mut self) -> Result<(O, Drafted), E> {
        let outputs = (self.forward)(self.step, self.inputs.clone())?;
        self.step.check_all_have_run()?;
        Ok((outputs, std::mem::take(&mut self.step.drafted)))
    }

    fn undo(&mut self) {
        self.step.rewind();
    }
}
