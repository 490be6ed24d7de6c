//! A layout as kernels know it at compile time, and the constant tables that go with it.

use turboquant_core::codebook::{Codebook, highest_uniform_level};
use turboquant_core::{Codec, Format, Layout, Matrix, Rotation, Side, SideLayout};

/// The codecs that the kernels implement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Coding {
    Table(PairTable),
    Int8,
    Fp8,
    Float16,
}

/// Words of the constants at which a [`Codebook`]'s parts start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PairTable {
    pub points: usize,
    pub points_start: usize,
    /// The grid, the entries, and then the points. A word has a cell of each quarter of the grid, so
    /// neighbouring cells are in different banks.
    pub encoder_start: usize,
    pub encoder_words: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SideSpec {
    pub part: SideLayout,
    pub coding: Coding,
    /// Word of the constants at which the rotation starts: its signs, then its mix.
    pub rotation_start: usize,
    /// Word at which QJL's projection starts, if the codec has one.
    pub projection_start: usize,
    seed: Option<u64>,
}

impl SideSpec {
    pub fn table(&self) -> Option<PairTable> {
        match self.coding {
            Coding::Table(table) => Some(table),
            Coding::Int8 | Coding::Fp8 | Coding::Float16 => None,
        }
    }

    pub fn is_qjl(&self) -> bool {
        matches!(self.part.codec, Codec::Qjl(_))
    }

    /// The highest level of a uniform codec.
    pub fn highest_level(&self) -> Option<f32> {
        match self.part.codec {
            Codec::Uniform(width) => Some(highest_uniform_level(width)),
            _ => None,
        }
    }

    /// The word of a block at which the second field starts, if that has a plane of its own.
    pub fn plane(&self) -> Option<usize> {
        self.part.second.filter(|field| field.stride == 1).map(|field| field.first / 2)
    }

    /// The words that a `Rotator` reads: the signs, and then the mix.
    pub fn rotation_words(&self) -> Vec<u32> {
        rotation_words(self.seed, self.part)
    }

    /// The same side, where those words start a buffer.
    pub fn with_rotation_first(self) -> Self {
        Self { rotation_start: 0, ..self }
    }

    /// Bit `s` is set if the rotation negates this channel of segment `s`.
    pub fn signs_by_segment(&self, channel: usize) -> u32 {
        let rotation = Rotation::new(self.seed, self.part.side, self.part.segments());
        rotation.signs().iter().rev().fold(0, |bits, signs| bits << 1 | signs >> channel & 1)
    }

    /// [`Quad`](super::Quad)s in a padded vector.
    pub fn quads(&self) -> usize {
        self.part.padded_dim / 4
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spec {
    pub layout: Layout,
    pub keys: SideSpec,
    pub values: SideSpec,
}

impl Spec {
    /// The spec of a [fused](Format::is_fused) format, and the words of its constants.
    pub fn new(layout: Layout) -> (Self, Vec<u32>) {
        let mut words = Vec::new();
        let keys = push_side(&mut words, &layout, Side::Keys, None);
        let values = push_side(&mut words, &layout, Side::Values, Some(keys));
        (Self { layout, keys, values }, words)
    }

    pub fn format(&self) -> Format {
        self.layout.format()
    }

    /// Whether each value has a centre, which attention sums apart from the codes.
    pub fn has_centres(&self) -> bool {
        self.values.part.second.is_some()
    }

    /// The word of a block at which the keys' corrections start, if they have any.
    pub fn corrections(&self) -> Option<usize> {
        self.keys.plane().filter(|_| self.format().protects_keys())
    }

    /// How many of an offset and a direction a page has. The second follows the first.
    pub fn page_vectors(&self) -> usize {
        usize::from(self.format().has_key_offsets()) + usize::from(self.format().protects_keys())
    }

    pub fn side(&self, side: Side) -> SideSpec {
        match side {
            Side::Keys => self.keys,
            Side::Values => self.values,
        }
    }

    /// Where `side`'s table starts when each distinct table takes `size` of one array.
    pub fn table_start(&self, side: Side, size: impl Fn(PairTable) -> usize) -> usize {
        if side == Side::Values && self.values.coding != self.keys.coding {
            self.keys.table().map_or(0, size)
        } else {
            0
        }
    }

    /// The length of that array.
    pub fn tables_size(&self, size: impl Fn(PairTable) -> usize) -> usize {
        self.table_start(Side::Values, &size) + self.values.table().map_or(0, size)
    }
}

fn rotation_words(seed: Option<u64>, part: SideLayout) -> Vec<u32> {
    let rotation = Rotation::new(seed, part.side, part.segments());
    let mix = rotation.mix().as_flattened().iter().map(|weight| weight.to_bits());
    rotation.signs().iter().copied().chain(mix).collect()
}

fn push_side(
    words: &mut Vec<u32>,
    layout: &Layout,
    side: Side,
    earlier: Option<SideSpec>,
) -> SideSpec {
    let part = layout.side(side);
    let rotation_start = words.len();
    let seed = Rotation::seed_of(layout.format());
    words.extend(rotation_words(seed, part));

    let projection_start = words.len();
    if let Codec::Qjl(_) = part.codec {
        let projection = Matrix::projection(layout.format().seed(), part.padded_dim);
        words.extend(projection.entries().iter().map(|entry| entry.to_bits()));
    }

    let coding = match (part.codec, earlier, Codebook::of_codec(part.codec)) {
        (codec, Some(earlier), _) if earlier.part.codec == codec => earlier.coding,
        (Codec::Uniform(_), _, Some(codebook)) => {
            // Its encoder is arithmetic.
            Coding::Table(PairTable { encoder_words: 0, ..push_table(words, codebook) })
        }
        (_, _, Some(codebook)) => Coding::Table(push_table(words, codebook)),
        (Codec::Int8, ..) => Coding::Int8,
        (Codec::Fp8, ..) => Coding::Fp8,
        _ => Coding::Float16,
    };
    SideSpec { part, coding, rotation_start, projection_start, seed }
}

fn push_table(words: &mut Vec<u32>, codebook: &Codebook) -> PairTable {
    let encoder_start = words.len();
    let (grid, quarter) = (codebook.grid(), codebook.grid().len() / 4);
    let cells = |word| u32::from_le_bytes(std::array::from_fn(|byte| grid[byte * quarter + word]));
    words.extend((0..quarter).map(cells));
    words.extend(codebook.entries());
    let points_start = words.len();
    words.extend(codebook.words());
    PairTable {
        points: codebook.words().len(),
        points_start,
        encoder_start,
        encoder_words: words.len() - encoder_start,
    }
}
