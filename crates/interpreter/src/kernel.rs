//! A loaded kernel, and its launch.

use crate::Card;
use crate::fault::{Fault, require};
use crate::isa::{Flow, Instruction, Shared};
use crate::lds::Lds;
use crate::listing::Listing;
use crate::memory::Memory;
use crate::operand::{EXEC, Operand, Place, SCALARS};
use crate::wave::{LANES, Wave};
use std::array::from_fn;
use std::collections::BTreeMap;

/// The byte of an ELF header that names the card.
const MACHINE_BYTE: usize = 48;

pub struct Kernel {
    pub name: String,
    /// The offset and size of each argument.
    pub arguments: Vec<(usize, usize)>,
    card: Card,
    listing: Listing,
    addresses: Vec<u64>,
    instructions: Vec<Instruction>,
}

#[derive(Clone)]
pub struct Launch {
    pub grid: [u32; 3],
    pub cube: [u32; 3],
    pub lds_bytes: usize,
    pub arguments: Vec<u8>,
}

impl Kernel {
    pub fn load(object: &[u8], card: Card) -> Result<Self, Fault> {
        require(
            object.get(MACHINE_BYTE) == Some(&card.machine),
            "the code object is for another card",
        )?;
        let listing = Listing::of(object)?;
        let (mut addresses, mut instructions, mut unknown) =
            (Vec::new(), Vec::new(), BTreeMap::new());
        for line in listing.lines() {
            let line = line.map_err(|text| Fault::Unknown(text.to_owned()))?;
            let (name, text) = (line.name, line.text);
            addresses.push(line.address);
            match Instruction::decode(line, &card) {
                Some(instruction) => instructions.push(instruction),
                None => drop(unknown.insert(name, text)),
            }
        }
        if !unknown.is_empty() {
            return Err(Fault::Unknown(unknown.into_values().collect::<Vec<_>>().join("; ")));
        }
        require(
            listing.values(".value_kind").all(|kind| !kind.starts_with("hidden")),
            "the kernel has hidden arguments",
        )?;
        let numbers = |key| listing.values(key).flat_map(str::parse::<usize>);
        let arguments = numbers(".offset").zip(numbers(".size")).collect();
        let name = listing.values(".name").last().unwrap_or_default().to_owned();
        Ok(Self { name, arguments, card, listing, addresses, instructions })
    }

    /// Cubes run one after another, and so do a cube's waves, from one barrier to the next.
    pub fn run(&self, launch: Launch, memory: &mut Memory) -> Result<(), Fault> {
        let Launch { grid, cube, lds_bytes, mut arguments } = launch;
        let setting = |name: &str| self.listing.setting(name);
        let (units, lds_bytes) = (
            cube.iter().product::<u32>() as usize,
            lds_bytes + setting("group_segment_fixed_size"),
        );
        let most_units =
            self.listing.values(".max_flat_workgroup_size").flat_map(str::parse).next();
        require(
            units <= most_units.unwrap_or(0),
            "the cube is larger than the kernel was compiled for",
        )?;
        require(lds_bytes <= self.card.lds_bytes, "the cube needs more LDS than the card has")?;
        // Four SIMDs share the waves, and each has 512 registers for a lane.
        require(
            units.div_ceil(4 * LANES) * setting("next_free_vgpr") <= 512,
            "the cube needs more registers than a compute unit has",
        )?;

        // The compiler may load a little past the last argument.
        arguments.resize(arguments.len().next_multiple_of(64), 0);
        let held = [memory.hold(dispatch_packet(grid, cube)), memory.hold(arguments)];
        let (preloaded, private_bytes) =
            (self.user_registers(held), setting("private_segment_fixed_size"));
        let has_id =
            ["x", "y", "z"].map(|axis| setting(&format!("system_sgpr_workgroup_id_{axis}")) == 1);
        let axes = setting("system_vgpr_workitem_id") + 1;
        for index in 0..grid.iter().product() {
            let ids = coordinates(index, grid)
                .into_iter()
                .zip(has_id)
                .filter_map(|(id, is_given)| is_given.then_some(id));
            let scalars: Vec<u32> = preloaded.iter().copied().chain(ids).collect();
            let waves = (0..units.div_ceil(LANES)).map(|index| {
                let mut wave = Wave::new(index, private_bytes);
                wave.scalars()[..scalars.len()].copy_from_slice(&scalars);
                wave.set_scalar(
                    &Operand::pair(EXEC),
                    u64::MAX >> (LANES - (units - index * LANES).min(LANES)),
                );
                // The first vector register has ten bits for each axis.
                let packed = |lane| {
                    let ids = coordinates((index * LANES + lane) as u32, cube);
                    ids[..axes].iter().rfold(0, |ids, id| ids << 10 | id)
                };
                wave.write(
                    &Operand::at(Place::Registers { first: SCALARS, count: 1 }),
                    0,
                    &from_fn(packed),
                );
                wave
            });
            self.run_cube(waves.collect(), &mut Shared { memory, lds: Lds::new(lds_bytes) })?;
        }
        held.into_iter().try_for_each(|address| memory.free(address))
    }

    /// The first scalar registers, which have what the descriptor asks for in a fixed order.
    fn user_registers(&self, [packet, arguments]: [u64; 2]) -> Vec<u32> {
        let fields = [
            ("private_segment_buffer", 4, 0),
            ("dispatch_ptr", 2, packet),
            ("queue_ptr", 2, 0),
            ("kernarg_segment_ptr", 2, arguments),
            ("dispatch_id", 2, 0),
            ("flat_scratch_init", 2, 0),
            ("private_segment_size", 1, 0),
        ];
        let asked = fields
            .into_iter()
            .filter(|(name, ..)| self.listing.setting(&format!("user_sgpr_{name}")) == 1);
        asked
            .flat_map(|(_, words, value)| {
                [value as u32, (value >> 32) as u32, 0, 0].into_iter().take(words)
            })
            .collect()
    }

    fn run_cube(&self, mut waves: Vec<Wave>, shared: &mut Shared) -> Result<(), Fault> {
        while !waves.is_empty() {
            for mut wave in std::mem::take(&mut waves) {
                if let Flow::Barrier = self.run_wave(&mut wave, shared)? {
                    waves.push(wave);
                }
            }
            shared.lds.pass_barrier();
        }
        Ok(())
    }

    /// Up to a barrier, or its end.
    fn run_wave(&self, wave: &mut Wave, shared: &mut Shared) -> Result<Flow, Fault> {
        let astray = || Fault::Invalid(format!("{} has left its code", self.name));
        loop {
            let instruction = self.instructions.get(wave.next).ok_or_else(astray)?;
            wave.next += 1;
            match instruction.run(wave, shared) {
                Ok(Flow::Next) => {}
                Ok(Flow::Jump(address)) => {
                    wave.next = self.addresses.binary_search(&address).map_err(|_| astray())?
                }
                Ok(stop) => return Ok(stop),
                Err(fault) => {
                    return Err(Fault::At {
                        kernel: self.name.clone(),
                        instruction: instruction.text.clone(),
                        fault: Box::new(fault),
                    });
                }
            }
        }
    }
}

fn coordinates(index: u32, [x, y, _]: [u32; 3]) -> [u32; 3] {
    [index % x, index / x % y, index / x / y]
}

/// HSA's, with the sizes of the cube and of the grid in units.
fn dispatch_packet(grid: [u32; 3], cube: [u32; 3]) -> Vec<u8> {
    let mut packet = vec![0; 64];
    for axis in 0..3 {
        packet[4 + 2 * axis..][..2].copy_from_slice(&(cube[axis] as u16).to_le_bytes());
        packet[12 + 4 * axis..][..4].copy_from_slice(&(grid[axis] * cube[axis]).to_le_bytes());
    }
    packet
}
