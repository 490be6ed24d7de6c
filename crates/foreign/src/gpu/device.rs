//! What all layers on one GPU share.

use super::binary::Binary;
use super::driver::{Driver, Function};
use super::lock;
use super::record::Recording;
use crate::{Error, Place, Recorder};
use cubecl::prelude::KernelId;
use cubecl::{CubeKernel, Device};
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

pub(super) struct Gpu {
    pub device: Device,
    pub driver: Box<dyn Driver>,
    recording: Mutex<Recording>,
    functions: Mutex<HashMap<KernelId, Function>>,
}

impl Gpu {
    /// CubeCL's own runtime is opened too, but only to describe the device.
    pub fn open(place: Place) -> Result<Arc<Self>, Error> {
        static OPEN: Mutex<Vec<(Place, Arc<Gpu>)>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        if let Some((_, gpu)) = open.iter().find(|(own, _)| *own == place) {
            return Ok(gpu.clone());
        }
        let (device, real, driver) = super::driver::open(place)?;
        let recorder =
            Recorder::new(real.name(), real.properties().clone(), real.target_properties().clone());
        let recording = Recording::new(recorder).into();
        let gpu = Arc::new(Self { device, driver, recording, functions: Mutex::default() });
        open.push((place, gpu.clone()));
        Ok(gpu)
    }

    pub fn recording(&self) -> MutexGuard<'_, Recording> {
        lock(&self.recording)
    }

    /// Loads a kernel, once. It is compiled unless `folder` has it.
    pub fn function(
        &self,
        kernel: &dyn CubeKernel,
        folder: Option<&Path>,
    ) -> Result<Function, Error> {
        let (id, mut functions) = (kernel.id(), lock(&self.functions));
        if let Some(&function) = functions.get(&id) {
            return Ok(function);
        }
        let name = format!("{}-{:x}", self.driver.target(), id.stable_hash());
        let file = folder.map(|folder| folder.join(name));
        let binary = match file.as_deref().and_then(Binary::read) {
            Some(binary) => binary,
            None => {
                let binary = Binary::compile(kernel, self.driver.compiler())?;
                // A folder that cannot be written only costs the next start its time.
                file.inspect(|file| drop(binary.write(file)));
                binary
            }
        };
        let cube = [id.cube_dim.x, id.cube_dim.y, id.cube_dim.z];
        let function = Function {
            handle: self.driver.load(&binary)?,
            cube,
            shared_bytes: binary.shared_bytes,
        };
        functions.insert(id, function);
        Ok(function)
    }
}
