//! The cooperative routine on emulated matrix cores, as if planes were 8, 32 or 64 units wide.

use turboquant_core::{Format, HeadShape, Layout, PageTable, Precision};
use turboquant_kernels::{AttentionPlan, Gpu, MatrixCores, Routine};
use turboquant_testkit::{Outcome, Suite, register};
use turboquant_verify::{Case, GpuSubject, HostTensor, Setup, Subject};

/// Each is a kernel for the software driver to compile, so CI has few. `TURBOQUANT_TEST_EMULATED`
/// asks for every case that the device has room for.
const CASES: [(&str, usize, usize); 7] = [
    ("number/rising_logits", 16, 64),
    ("number/outliers", 16, 64),
    ("number/key_bias_of_600", 16, 64),
    ("length/0_1_17_200_in_32_splits", 16, 64),
    ("width/k2.5v2_dim128", 16, 64),
    ("width/k3.5v8_dim96", 16, 32),
    ("setting/nothing_exact", 8, 8),
];

pub fn register(suite: &mut Suite) {
    register!(suite.on_each_gpu: every_width_gives_the_same_bytes_and_bits);
    let mut cases = CASES.map(|(name, edge, width)| (name.to_owned(), edge, width)).to_vec();
    if std::env::var_os("TURBOQUANT_TEST_EMULATED").is_some() {
        let others = Case::all()
            .into_iter()
            .filter(|case| CASES.iter().all(|(name, ..)| *name != case.name()));
        cases.extend(others.map(|case| (case.name().to_owned(), 16, 64)));
    }
    for (name, edge, width) in cases {
        suite.on_each_gpu(&format!("emulated::edge{edge}_width{width}::{name}"), move |gpu| {
            Case::named(&name)?.run(&subject(gpu, edge, width)).map(drop)
        });
    }
}

fn subject(gpu: &Gpu, edge: usize, width: usize) -> GpuSubject {
    let mut subject = GpuSubject::new(gpu.device.client(), Routine::Cooperative);
    subject.matrix_cores = MatrixCores::emulated(edge, width);
    subject
}

fn every_width_gives_the_same_bytes_and_bits(gpu: &Gpu) -> Outcome {
    let layout = Layout::new(Format::default(), HeadShape::new(1, 32))?;
    let setup = Setup::new(layout, PageTable::interleaved(1, 3)?, Precision::F32);
    let normal = |heads, tokens, seed| HostTensor::normal([1, heads, tokens, 32], seed);
    // Logits that keep rising make the sums go through shared memory.
    let keys = normal(1, 300, 1).map(|[_, _, token, _], value| value * token as f32 / 50.0);
    let mut results = Vec::new();
    for width in [8, 32, 64] {
        let mut subject = subject(gpu, 16, width);
        subject.plan = Some(AttentionPlan::new(Routine::Cooperative, 16, 128, 32).with_splits(2));
        let mut cache = subject.open(&setup)?;
        cache.append(&keys, &normal(1, 300, 2))?;
        results.push((cache.attend(&normal(5, 7, 3), 0.2)?, cache.pool()?));
    }
    assert!(results[0].0.data().iter().all(|value| value.is_normal()));
    assert!(results[1] == results[0] && results[2] == results[0]);
    Ok(())
}
