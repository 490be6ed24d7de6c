//! What is fixed when a routine is compiled.

use crate::Geometry;
use crate::common::spec::Spec;

/// The part of a plan that changes the generated code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Blueprint {
    pub spec: Spec,
    pub rows: usize,
    pub units: usize,
    pub tile_tokens: usize,
    pub table_copies: usize,
    pub vector_words: usize,
    /// Whether the portable routine unrolls its loops over a vector, which lets their loads overlap.
    pub unrolled: bool,
    /// The most shared memory that the device gives a cube.
    pub shared_limit: usize,
    /// How a plane holds its operands, for all but the portable routine.
    pub geometry: Geometry,
    /// Whether values of next to no weight are skipped.
    pub sparse: bool,
    pub has_soft_cap: bool,
    /// Whether the register routine writes the output too.
    pub finishes: bool,
    /// CubeCL finds a kernel on disk by a hash that leaves out which of its optional arguments it has. So all that decides
    /// those must be in a blueprint too.
    pub options: [bool; 5],
}
