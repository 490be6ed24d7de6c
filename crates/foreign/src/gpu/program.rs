//! A call's launches, ready for any buffers of the same kind.

use super::device::Gpu;
use super::driver::Function;
use super::record::{Base, Launches, Pointer, add_constant};
use crate::{Call, Error};
use std::path::Path;
use std::ptr;
use std::sync::Arc;

struct Launch {
    function: Function,
    grid: [u32; 3],
    pointers: Vec<Pointer>,
    /// Its last argument, where the driver takes them by value.
    scalars: Vec<u64>,
}

pub(super) struct Program {
    gpu: Arc<Gpu>,
    launches: Vec<Launch>,
    /// A few kilobytes of the driver's memory. They must outlive a graph, so they cannot be from a framework's pool for one.
    constants: usize,
    pub scratch_bytes: usize,
}

impl Program {
    /// Compiles, loads and uploads. None of that touches the caller's stream, so it can be done during a capture.
    pub fn new(
        gpu: &Arc<Gpu>,
        recorded: Launches,
        kernel_folder: Option<&Path>,
    ) -> Result<Self, Error> {
        let _relaxed = gpu.driver.relax_capture()?;
        let (Launches { list, mut constants, scratch_bytes }, mut launches) =
            (recorded, Vec::new());
        for mut launch in list {
            let mut scalars = launch.scalars.data;
            let uploaded = match gpu.driver.compiler().1.grid_constants {
                true => scalars[launch.scalars.dynamic_metadata_offset..].to_vec(),
                false => std::mem::take(&mut scalars),
            };
            if !uploaded.is_empty() {
                launch.pointers.push(add_constant(&mut constants, bytemuck::cast_slice(&uploaded)));
            }
            let function = gpu.function(&*launch.kernel, kernel_folder)?;
            launches.push(Launch {
                function,
                grid: launch.grid,
                pointers: launch.pointers,
                scalars,
            });
        }
        // A step of padding alone has none, and a driver allocates no less than a byte.
        constants.push(0);
        Ok(Self {
            gpu: gpu.clone(),
            launches,
            constants: gpu.driver.upload(&constants)?,
            scratch_bytes,
        })
    }

    /// # Safety
    /// `call` is of its kind, and has good addresses, as `scratch` is. The device is current.
    pub unsafe fn launch(&self, call: &Call, scratch: usize, stream: usize) -> Result<(), Error> {
        let address = |&(base, offset): &Pointer| {
            offset.wrapping_add(match base {
                Base::Memory(index) => call.memory[index].address,
                Base::Tensor(role) => call.tensor(role).expect("its kind has it").address,
                Base::Scratch => scratch,
                Base::Constants => self.constants,
            })
        };
        for Launch { function, grid, pointers, scalars } in &self.launches {
            let addresses: Vec<usize> = pointers.iter().map(address).collect();
            let mut arguments: Vec<_> =
                addresses.iter().map(|own| ptr::from_ref(own).cast_mut().cast()).collect();
            arguments.push(scalars.as_ptr().cast_mut().cast());
            // SAFETY: the caller's. These are the arguments that CubeCL would give it.
            unsafe { self.gpu.driver.launch(*function, *grid, stream, &mut arguments) }?;
        }
        Ok(())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: a layer waits for the device before it drops a program, and so does the driver.
        let _ = self
            .gpu
            .driver
            .enter()
            .and_then(|_current| unsafe { self.gpu.driver.free(self.constants) });
    }
}
