//! Criterion benches of the store, decode and prefill, on the CPU and on every GPU of the build.
//!
//! They are named `DEVICE/CELL`, so `cargo bench --features criterion --bench calls -- cpu` picks
//! a device.

use criterion::{Criterion, SamplingMode, Throughput};
use std::cell::LazyCell;
use std::time::Duration;
use turboquant_autotune::trial::{Cell, CpuFixture, GpuFixture, TrialError, Work};
use turboquant_core::Precision;
use turboquant_kernels::Gpu;
use turboquant_runtime::plans::Planner;

fn cells(is_real_gpu: bool) -> [Cell; 3] {
    let cell = |work, on_gpu: &str, on_cpu: &str, queries| {
        let mut cell = Cell::new(work, if is_real_gpu { on_gpu } else { on_cpu }.parse().unwrap());
        cell.queries = queries;
        cell
    };
    [
        cell(Work::Store, "1x32K", "1x2K", 1),
        cell(Work::Decode, "32x8K", "1x8K", 1),
        cell(Work::Prefill, "1x32K", "1x1K", if is_real_gpu { 2048 } else { 64 }),
    ]
}

/// `time` adds up so many calls. Criterion calls it only if the bench is among those asked for.
fn bench(
    criterion: &mut Criterion,
    device: &str,
    cell: &Cell,
    precision: Precision,
    mut time: impl FnMut(u64) -> Duration,
) {
    criterion
        .benchmark_group(device)
        .sampling_mode(SamplingMode::Flat)
        .sample_size(10)
        .throughput(Throughput::Bytes(cell.bytes(precision).unwrap() as u64))
        .bench_function(cell.to_string(), |bencher| bencher.iter_custom(&mut time));
}

fn total(mut sample: impl FnMut() -> Result<f64, TrialError>, calls: u64) -> Duration {
    Duration::from_secs_f64((0..calls).map(|_| sample().unwrap()).sum::<f64>() / 1e6)
}

fn on_the_cpu(criterion: &mut Criterion) {
    for cell in cells(false) {
        let fixture = LazyCell::new(|| {
            let fixture = CpuFixture::new(&cell).unwrap();
            fixture.check().unwrap();
            fixture
        });
        bench(criterion, "cpu", &cell, Precision::F32, |calls| total(fixture.sampler(), calls));
    }
}

fn on_each_gpu(criterion: &mut Criterion) {
    for gpu in Gpu::all() {
        for cell in cells(!gpu.capabilities.is_software) {
            let mut fixture = LazyCell::new(|| {
                let mut fixture = GpuFixture::new(&gpu.device.client(), &cell).unwrap();
                let plan = fixture.planned(&Planner::new(fixture.kernels(), None)).unwrap().plan;
                fixture.check(plan).unwrap();
                (fixture, plan)
            });
            bench(criterion, &gpu.label(), &cell, gpu.capabilities.usual_precision(), |calls| {
                let (fixture, plan) = &mut *fixture;
                total(fixture.sampler(*plan).unwrap(), calls)
            });
        }
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    on_the_cpu(&mut criterion);
    on_each_gpu(&mut criterion);
    criterion.final_summary();
}
