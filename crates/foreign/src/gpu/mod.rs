//! A call on a GPU: recorded the first time that one of its kind comes, and then only launched.

mod binary;
mod device;
mod driver;
mod program;
mod record;

use crate::{Call, Error, Place, Settings};
use device::Gpu;
use program::Program;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use turboquant_runtime::gpu::GpuEngine;

/// Past so many programs that no graph holds, all of those are freed. That waits for the device, so it should be rare.
const MOST_PROGRAMS: usize = 1024;
/// The widest load.
const ALIGNMENT: usize = 16;

pub(crate) struct Layer {
    gpu: Arc<Gpu>,
    engine: GpuEngine,
    settings: Settings,
    /// By their calls' [`kind`].
    programs: Mutex<HashMap<Call, Kept>>,
}

struct Kept {
    program: Program,
    /// Nothing tells us when a graph ends, so such a program stays.
    is_captured: bool,
}

impl Layer {
    pub fn new(settings: Settings, place: Place) -> Result<Self, Error> {
        let gpu = Gpu::open(place)?;
        let (client, profile) = (gpu.recording().client().clone(), settings.profile.as_deref());
        let engine = GpuEngine::through(&client, settings.layout, profile, &gpu.device)?;
        Ok(Self { gpu, engine, settings, programs: Mutex::default() })
    }

    /// # Safety
    /// As for `Layer::run`.
    pub unsafe fn run<E: From<Error>>(
        &self,
        call: &Call,
        stream: usize,
        scratch: impl FnOnce(usize) -> Result<usize, E>,
    ) -> Result<(), E> {
        let (driver, kind) = (&*self.gpu.driver, kind(call));
        let _current = driver.enter()?;
        let (mut programs, is_captured) = (lock(&self.programs), driver.is_capturing(stream)?);
        if !programs.contains_key(&kind) {
            if !is_captured
                && programs.values().filter(|kept| !kept.is_captured).count() >= MOST_PROGRAMS
            {
                driver.synchronize()?;
                programs.retain(|_, kept| kept.is_captured);
            }
            let mut recording = self.gpu.recording();
            let launches = recording.record(&self.engine, &self.settings.softmax, &kind)?;
            let program =
                Program::new(&self.gpu, launches, self.settings.kernel_folder.as_deref())?;
            programs.insert(kind.clone(), Kept { program, is_captured });
        }
        let kept = programs.get_mut(&kind).expect("it has just been made");
        kept.is_captured |= is_captured;
        let scratch = scratch(kept.program.scratch_bytes)?;
        // SAFETY: the caller's. The launch code has checked a call of this kind.
        Ok(unsafe { kept.program.launch(call, scratch, stream) }?)
    }
}

/// All of a call that its launches depend on: of each address only its alignment, and its contexts to a sixteenth. So one
/// program serves all layers of a model, for many steps.
fn kind(call: &Call) -> Call {
    let mut kind = call.clone();
    kind.memory.iter_mut().for_each(|buffer| buffer.address %= ALIGNMENT);
    kind.tensors.iter_mut().flatten().for_each(|tensor| tensor.address %= ALIGNMENT);
    for context in &mut kind.contexts {
        *context = context.next_multiple_of((context.next_power_of_two() / 16).max(128));
    }
    kind
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
