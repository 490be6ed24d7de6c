//! Counting what a plane of the register routine issues on an AMD card, from its disassembly.

use std::collections::HashMap;

/// What some code issues.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Cost {
    pub instructions: f64,
    /// Cycles for which a compute unit issues those of the vector ALU.
    pub vector_cycles: f64,
    /// From memory or from LDS.
    loads: f64,
}

struct Instruction<'a> {
    name: &'a str,
    address: u64,
    target: Option<u64>,
}

/// From an instruction on, the cheapest way round the loop, and the cheapest of those that load the most.
type Ways = [Cost; 2];

/// The mean cost of a pass of the loop. One in each page takes the branches that load more. Masks and rescaling the sums, which
/// are rare, are left out.
pub(super) fn cost_of_pass(listing: &str, page_passes: usize) -> Option<Cost> {
    let code: Vec<Instruction> = listing.lines().filter_map(Instruction::parse).collect();
    // The compiler may have put a copy of the first pass before the loop.
    let mut products = (0..code.len()).filter(|&index| code[index].name.starts_with("v_mfma"));
    let [usual, first] =
        products.find_map(|product| ways(&code, product, product, &mut HashMap::new()))?;
    let mean = |of: fn(Cost) -> f64| of(usual) + (of(first) - of(usual)) / page_passes as f64;
    Some(Cost {
        instructions: mean(|cost| cost.instructions),
        vector_cycles: mean(|cost| cost.vector_cycles),
        loads: mean(|cost| cost.loads),
    })
}

fn ways(
    code: &[Instruction],
    from: usize,
    to: usize,
    known: &mut HashMap<usize, Option<Ways>>,
) -> Option<Ways> {
    if let Some(&found) = known.get(&from) {
        return found;
    }
    known.insert(from, None);
    let instruction = code.get(from)?;
    let next = (!matches!(instruction.name, "s_branch" | "s_endpgm")).then_some(from + 1);
    let target =
        instruction.target.and_then(|target| code.iter().position(|other| other.address == target));
    let onward = next.into_iter().chain(target).filter_map(|next| {
        if next == to { Some(Ways::default()) } else { ways(code, next, to, known) }
    });
    let better = |[a, first_a]: Ways, [b, first_b]: Ways| {
        let rank = |cost: Cost| (-cost.loads, cost.vector_cycles);
        [
            if a.vector_cycles <= b.vector_cycles { a } else { b },
            if rank(first_a) <= rank(first_b) { first_a } else { first_b },
        ]
    };
    let found = onward.reduce(better).map(|both| both.map(|rest| instruction.before(rest)));
    known.insert(from, found);
    found
}

impl<'a> Instruction<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (text, encoding) = line.strip_prefix('\t')?.split_once("// ")?;
        let address = u64::from_str_radix(encoding.split_once(':')?.0, 16).ok()?;
        let mut words = text.split_whitespace();
        let name = words.next()?;
        let jump = words
            .next()
            .filter(|_| name.contains("branch"))
            .and_then(|words| words.parse::<u16>().ok());
        Some(Self {
            name,
            address,
            target: jump.map(|words| address.wrapping_add_signed(4 + 4 * i64::from(words as i16))),
        })
    }

    fn before(&self, rest: Cost) -> Cost {
        let is_load = self.name.starts_with("global_load") || self.name.starts_with("ds_read");
        Cost {
            instructions: rest.instructions + 1.0,
            vector_cycles: rest.vector_cycles + self.vector_cycles(),
            loads: rest.loads + f64::from(is_load),
        }
    }

    /// A SIMD takes four cycles for a plane, and a compute unit has four. A matrix product then goes on in its own pipe.
    fn vector_cycles(&self) -> f64 {
        const QUARTER_RATE: [&str; 8] =
            ["exp", "log", "rcp", "rsq", "sqrt", "mul_lo_u32", "mul_hi_u32", "mad_u64"];
        match self.name.strip_prefix("v_") {
            Some(name) if QUARTER_RATE.iter().any(|slow| name.starts_with(slow)) => 4.0,
            Some(_) => 1.0,
            None => 0.0,
        }
    }
}

#[test]
fn a_branch_that_loads_is_charged_once_in_a_page() {
    let code = [
        "v_mfma",
        "v_mov",
        "v_mfma",
        "s_cbranch_scc1 2",
        "v_exp",
        "ds_read",
        "s_cbranch_scc1 1",
        "v_exp",
        "s_cbranch_scc0 65528",
        "v_mov",
        "s_endpgm",
    ];
    let line = |(index, text)| format!("\t{text} // {:X}: 0\n", 4 * index);
    let listing: String = code.iter().enumerate().map(line).collect();
    assert_eq!(
        cost_of_pass(&listing, 4),
        Some(Cost { instructions: 5.5, vector_cycles: 3.0, loads: 0.25 })
    );
    assert_eq!(cost_of_pass(&listing.replace("65528", "0"), 4), None);
}
