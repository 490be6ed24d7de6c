use turboquant_core::Side;
use turboquant_verify::{
    Cache, Case, CpuSubject, Failure, HostTensor, Setup, Subject, Tolerance, compare_vectors,
};

fn failures(cases: Vec<Case>) -> Vec<String> {
    let failure =
        |case: &Case| case.run(&CpuSubject).err().map(|error| format!("{}: {error}", case.name()));
    cases.iter().filter_map(failure).collect()
}

#[test]
fn the_cpu_matches_the_oracle() {
    assert_eq!(failures(Case::all()), Vec::<String>::new());
}

#[test]
fn every_key_width_works_with_every_value_width() {
    assert_eq!(failures(Case::every_format()), Vec::<String>::new());
}

#[test]
fn nan_fails_a_comparison() {
    let mismatch = compare_vectors(&[1.0, f32::NAN], &[1.0, 2.0], 1e9).unwrap_err();
    assert!(mismatch.to_string().contains("element 1 is NaN, expected 2"), "{mismatch}");
}

#[derive(Clone, Copy)]
enum Fault {
    StoresOtherValues,
    ScalesLogits,
    SwapsSides,
}

struct Faulty(Fault, Box<dyn Cache>);

impl Subject for Fault {
    fn open(&self, setup: &Setup) -> Result<Box<dyn Cache>, Failure> {
        Ok(Box::new(Faulty(*self, CpuSubject.open(setup)?)))
    }

    fn tolerance(&self) -> Tolerance {
        Tolerance::Single
    }
}

impl Faulty {
    /// Negating a channel keeps the norm, so only the codes show it.
    fn values(&self, values: &HostTensor) -> HostTensor {
        let is_faulty = matches!(self.0, Fault::StoresOtherValues);
        values.map(|[.., channel], value| if is_faulty && channel == 0 { -value } else { value })
    }
}

impl Cache for Faulty {
    fn masked(
        &mut self,
        operation: turboquant_core::Operation,
        masks: &[turboquant_core::Mask],
        inputs: [&HostTensor; 3],
        scale: f32,
    ) -> Result<HostTensor, Failure> {
        self.1.masked(operation, masks, inputs, scale)
    }

    fn append_with(
        &mut self,
        queries: Option<&HostTensor>,
        keys: &HostTensor,
        values: &HostTensor,
    ) -> Result<(), Failure> {
        self.1.append_with(queries, keys, &self.values(values))
    }

    fn forward(
        &mut self,
        queries: &HostTensor,
        keys: &HostTensor,
        values: &HostTensor,
        scale: f32,
    ) -> Result<HostTensor, Failure> {
        let scale = if matches!(self.0, Fault::ScalesLogits) { scale * 1.001 } else { scale };
        self.1.forward(queries, keys, &self.values(values), scale)
    }

    fn attend(&mut self, queries: &HostTensor, scale: f32) -> Result<HostTensor, Failure> {
        self.1.attend(queries, scale)
    }

    fn dequantize(&mut self, side: Side, length: usize) -> Result<HostTensor, Failure> {
        self.1
            .dequantize(if matches!(self.0, Fault::SwapsSides) { Side::Keys } else { side }, length)
    }

    fn pool(&mut self) -> Result<Vec<u32>, Failure> {
        self.1.pool()
    }

    fn exact(&mut self) -> Result<Vec<f32>, Failure> {
        self.1.exact()
    }
}

#[test]
fn the_oracle_finds_planted_faults() {
    let faults = [
        (Fault::StoresOtherValues, "store: Values"),
        (Fault::ScalesLogits, "query head"),
        (Fault::SwapsSides, "dequantized Values"),
    ];
    for (fault, place) in faults {
        let failure = Case::all()[0].run(&fault).unwrap_err().to_string();
        assert!(failure.contains(place), "{failure}");
    }
}
