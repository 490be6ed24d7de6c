//! What holds for every key and value, whatever its format.

/// The widest key or value.
pub const MAX_HEAD_DIM: usize = 576;

/// Vectors are padded to whole segments of this many coordinates. On a GPU, one unit holds one
/// segment in its registers.
pub const SEGMENT: usize = 32;

/// Keys or values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// Keys.
    Keys,
    /// Values.
    Values,
}

impl Side {
    /// Keys, then values.
    pub const BOTH: [Self; 2] = [Self::Keys, Self::Values];
}

impl std::fmt::Display for Side {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(if *self == Self::Keys { "keys" } else { "values" })
    }
}
