//! NVIDIA's instructions. Every lane of a plane must take part in those that cross lanes.

#![allow(unused_variables, reason = "an intrinsic uses its arguments only when it is traced")]

use crate::common::ptx::{MEMORY, pointer_to, ptx};
use cubecl::prelude::*;

/// The word of the lane whose number is the low five bits of `lane`. CubeCL's own first asks which lanes are active.
#[cube]
pub(super) fn shuffle(word: u32, lane: u32) -> u32 {
    intrinsic!(|scope| {
        let operands = vec![word.read_value(scope), lane.read_value(scope)];
        ptx(scope, "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", &["=r", "r", "r"], operands)[0].into()
    })
}

/// The transpose of 8 × 8 halves, of which each fragment row has a row.
#[cube]
pub(super) fn transpose(word: u32) -> u32 {
    intrinsic!(|scope| {
        let text = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;";
        ptx(scope, text, &["=r", "r"], vec![word.read_value(scope)])[0].into()
    })
}

/// Each digit of `choices` picks one of the bytes of `word`, or is 4 for a zero.
#[cube]
pub(super) fn permute(word: u32, choices: u32) -> u32 {
    intrinsic!(|scope| {
        let operands = vec![word.read_value(scope), choices.read_value(scope)];
        ptx(scope, "prmt.b32 $0, $1, 0, $2;", &["=r", "r", "r"], operands)[0].into()
    })
}

/// The high halves of two words. LLVM would put its own conversion off until the result is used, and hold both words so long.
#[cube]
pub(super) fn high_halves(low: u32, high: u32) -> u32 {
    intrinsic!(|scope| {
        let operands = vec![low.read_value(scope), high.read_value(scope)];
        ptx(scope, "prmt.b32 $0, $1, $2, 0x7632;", &["=r", "r", "r"], operands)[0].into()
    })
}

/// The words of the first of `buffer`. The assembler moves an ordinary load of constant memory past a barrier, but not this.
#[cube]
pub(super) fn load_now<N: Size>(
    buffer: &[Vector<u32, N>],
    #[comptime] words: usize,
) -> Sequence<u32> {
    intrinsic!(|scope| {
        let results: Vec<_> = (0..words).map(|word| format!("${word}")).collect();
        let text = match words {
            1 => "ld.global.u32 $0, [$1];".into(),
            _ => format!("ld.global.v{words}.u32 {{{}}}, [${words}];", results.join(", ")),
        };
        let constraints = [vec!["=r"; words], vec!["l", MEMORY]].concat();
        let mut loaded = Sequence::<u32>::__expand_new(scope);
        for word in ptx(scope, &text, &constraints, vec![pointer_to(scope, buffer)]) {
            loaded.__expand_push_method(scope, word.into());
        }
        loaded
    })
}

/// Asks for the first of `buffer` in the second-level cache, which takes no register and waits for nothing.
#[cube]
pub(super) fn prefetch<T: CubePrimitive>(buffer: &[T]) {
    intrinsic!(|scope| {
        ptx(scope, "prefetch.global.L2 [$0];", &["l"], vec![pointer_to(scope, buffer)]);
    })
}

/// Adds one to the first of `counters`, and returns what it was. A cube then sees the stores that the others made before
/// theirs, if a barrier stands on either side.
#[cube]
pub(super) fn count(counters: &[Atomic<u32>]) -> u32 {
    intrinsic!(|scope| {
        let text = "atom.acq_rel.gpu.global.add.u32 $0, [$1], 1;";
        ptx(scope, text, &["=r", "l", MEMORY], vec![pointer_to(scope, counters)])[0].into()
    })
}
