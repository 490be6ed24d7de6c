//! What is fixed when a routine is compiled.

use crate::common::spec::Spec;
use crate::{Geometry, MatrixCores};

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
    /// The device's, for the cooperative routine.
    pub cores: Option<MatrixCores>,
    /// The device's, for the two MMA routines.
    pub geometry: Geometry,
    /// Whether values of next to no weight are skipped.
    pub sparse: bool,
    /// CubeCL finds a kernel on disk by a hash that leaves out which of its optional arguments it has. So each of those
    /// must be in a blueprint too.
    pub has_soft_cap: bool,
}
