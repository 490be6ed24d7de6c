//! Recording a step as a graph.

use crate::Error;
use crate::fixed::Fixed;
use burn::backend::{Backend, BackendGraph, Dispatch};
use burn::tensor::Device;

/// Runs before the recorded one. Fusion allocates differently until its plans have settled, and
/// recording may allocate nothing new.
const WARM_UP_RUNS: usize = 3;

/// A step that can be run several times over, from the same state.
pub(crate) trait Repeatable {
    type Outputs: Fixed;
    type Error: From<Error>;

    fn run(&mut self) -> Result<Self::Outputs, Self::Error>;

    /// Goes back to before the run, whether it has failed or not.
    fn undo(&mut self);

    /// Most faults show here, before the device's allocator is involved.
    fn rehearse(&mut self, device: &Device) -> Result<(), Self::Error> {
        // Fusion skips work whose result is dropped first.
        let outputs = self.run();
        let finished = device.sync();
        self.undo();
        outputs?;
        Ok(finished.map_err(Error::device_failed)?)
    }
}

pub(crate) struct Recording<O> {
    graph: BackendGraph<Dispatch>,
    outputs: O,
}

impl<O: Fixed> Recording<O> {
    /// Of a step that has been rehearsed. `None` if the device cannot record it.
    pub fn new<S: Repeatable<Outputs = O>>(
        step: &mut S,
        device: &Device,
    ) -> Result<Option<Self>, S::Error> {
        if Dispatch::graph_prepare(device.as_dispatch()).is_err() {
            return Ok(None);
        }
        let warmed = (0..WARM_UP_RUNS).try_for_each(|_| step.rehearse(device));
        if Dispatch::graph_start_capture(device.as_dispatch()).is_err() {
            return warmed.map(|()| None);
        }
        // Only stopping returns the stream to normal, so it happens whatever has failed.
        let outputs = warmed.and_then(|()| step.run());
        let graph = Dispatch::graph_stop_capture(device.as_dispatch());
        step.undo();
        let outputs = outputs?;
        Ok(graph.ok().map(|graph| Self { graph, outputs }))
    }

    /// Returns a copy of the outputs, which later replays leave alone.
    ///
    /// # Safety
    /// All that the step read or wrote is alive, and no other thread is using what it writes.
    pub unsafe fn replay(&self, device: &Device) -> Result<O, Error> {
        // SAFETY: the caller's.
        unsafe { Dispatch::graph_replay(device.as_dispatch(), &self.graph) }
            .map_err(Error::device_failed)?;
        Ok(self.outputs.duplicate())
    }
}
