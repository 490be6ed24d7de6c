//! What the host allocates. Each test runs again in a process of its own, where nothing else does.

use crate::support::normal;
use burn::tensor::{Device, Tensor};
use burn_turboquant::{Error, KvPoolConfig, PoolError, QuantizedKvConfig};
use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use turboquant_core::SplitMix64;
use turboquant_testkit::{Outcome, Suite};

const ALONE: &str = "TURBOQUANT_TEST_ALONE";

static NOW: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it only counts, and leaves all else to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(NOW.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        NOW.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn register(suite: &mut Suite) {
    let mut alone = |name: &'static str, test: fn(&Device) -> Outcome| {
        suite.test(name, move || {
            if std::env::var_os(ALONE).is_some() {
                return test(&Device::flex());
            }
            let output = Command::new(std::env::current_exe()?)
                .args(["--exact", name])
                .env(ALONE, "1")
                .output()?;
            let said = String::from_utf8_lossy(&output.stdout);
            assert!(output.status.success() && said.contains("1 passed"), "{said}");
            Ok(())
        })
    };
    alone("cpu::scratch_does_not_grow_with_the_context", scratch_does_not_grow_with_the_context);
    alone(
        "cpu::chunks_peak_at_the_packed_size_and_one_chunk",
        chunks_peak_at_the_packed_size_and_one_chunk,
    );
    alone("cpu::a_million_operations_hold_memory_flat", a_million_operations_hold_memory_flat);
}

/// The most that is allocated during `work`, beyond what was before.
fn peak_of(work: impl FnOnce() -> Outcome) -> usize {
    let before = NOW.load(Relaxed);
    PEAK.store(before, Relaxed);
    work().unwrap();
    PEAK.load(Relaxed) - before
}

fn scratch_does_not_grow_with_the_context(device: &Device) -> Outcome {
    let chunk = normal([1, 1, 2048, 32], 1, device);
    let [short, long] = [4096, 131_072].map(|context| {
        let mut kv =
            QuantizedKvConfig::new(1, 32).with_max_tokens(context + 2048).init(device).unwrap();
        (0..context / 2048).for_each(|_| kv.append(chunk.clone(), chunk.clone()).unwrap());
        peak_of(|| Ok(kv.forward(chunk.clone(), chunk.clone(), chunk.clone()).map(drop)?))
    });
    assert!(long < short + short / 4, "{long} bytes against {short}");
    Ok(())
}

fn chunks_peak_at_the_packed_size_and_one_chunk(device: &Device) -> Outcome {
    let mut kv = QuantizedKvConfig::new(8, 128).init(device)?;
    kv.reserve(8192)?;
    let chunk = || Tensor::ones([1, 8, 512, 128], device);
    let peak = peak_of(|| Ok((0..16).try_for_each(|_| kv.append(chunk(), chunk()))?));
    let (packed, chunk) = (kv.memory().used_bytes, 2 * 4 * 8 * 512 * 128);
    assert!(packed + chunk <= peak && peak < packed + chunk + chunk / 10, "{peak} for {packed}");
    Ok(())
}

fn a_million_operations_hold_memory_flat(device: &Device) -> Outcome {
    let layer = QuantizedKvConfig::new(1, 2).with_format("k4v4+page=32".parse()?);
    let mut pool = KvPoolConfig::of_tokens([layer], 2048).with_max_sequences(12).init(device)?;
    let (empty, ones) = (pool.usage(), Tensor::<3>::ones([24, 1, 2], device));
    let (mut random, mut live, mut marks) =
        (SplitMix64::new(1), Vec::new(), Vec::with_capacity(10));
    for operation in 1..=1_000_000 {
        let mut below = |bound: usize| random.next_u64() as usize % bound;
        let prompt = |first: usize, count| (first as u32..).take(count).collect::<Vec<u32>>();
        if live.len() < 3 {
            let first = below(6);
            live.push((pool.resume("", &prompt(first, below(150)))?.sequence, first));
        } else {
            let (sequence, first) = live.swap_remove(below(live.len()));
            let (length, choice) = (pool.len(sequence)?, below(8));
            match choice {
                0 => pool.close(sequence)?,
                1 | 2 => pool.retire(sequence, "", &prompt(first, length))?,
                3 => match pool.roll_back(sequence, below(40).min(length)) {
                    Err(Error::Pool(PoolError::Dependent { allowed, .. })) => {
                        pool.roll_back(sequence, allowed)?
                    }
                    result => result?,
                },
                4 if live.len() < 5 => live.push((pool.fork(sequence)?, first)),
                5 if live.len() < 5 => live.push((pool.import(&pool.export(sequence)?)?, first)),
                _ if length < 200 => {
                    let new = ones.clone().narrow(0, 0, [1, 1, 1, 24][below(4)]);
                    pool.step(&[(sequence, new.dims()[0])])?.forward(
                        0,
                        new.clone(),
                        new.clone(),
                        new,
                    )?;
                }
                _ => pool.reorder(&[sequence], &[0])?,
            }
            live.extend((choice > 2).then_some((sequence, first)));
        }
        marks.extend((operation % 100_000 == 0).then(|| NOW.load(Relaxed)));
    }
    // The remembered token ids come and go.
    assert!(marks.iter().all(|mark| mark.abs_diff(marks[0]) < 16_384), "{marks:?}");
    live.into_iter().try_for_each(|(sequence, _)| pool.close(sequence))?;
    pool.forget("");
    assert_eq!(pool.usage(), empty);
    Ok(())
}
