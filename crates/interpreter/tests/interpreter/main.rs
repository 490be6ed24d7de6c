//! The conformance cases on AMD's code objects, through CubeCL's HIP runtime. `cargo xtask compile` runs a few of
//! them, and `cargo xtask interpret` all.

mod faults;
mod foreign;

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::process::ExitCode;
use std::{env, fs, io};
use tempfile::TempDir;
use turboquant_interpreter::CARDS;
use turboquant_kernels::{AttentionPlan, Gpu, Routine};
use turboquant_testkit::{Outcome, Suite};
use turboquant_verify::{Case, GpuSubject};

/// A card, and whether it emulates NVIDIA's geometry. Only the MI355 has the shared memory for NVIDIA's plans.
const DEVICES: [(&str, usize, bool); 4] =
    [("gfx942", 0, false), ("gfx950", 1, false), ("gfx90a", 2, false), ("nvidia", 1, true)];

/// Compiling takes the time, so most of these share their kernels.
const FEW: [&str; 30] = [
    "gfx942::latent-mma::latent/512_and_64_in_bf16",
    "gfx950::latent-mma::latent/rising_logits",
    "nvidia::latent-mma::latent/rising_logits",
    "gfx942::register-mma::mask/trees",
    "gfx942::subgroup::width/k4v4_dim64",
    "gfx942::subgroup::number/rising_logits",
    "gfx942::subgroup::setting/small_pages_and_another_seed",
    "nvidia::register-mma::sparse/nothing_to_skip",
    "gfx950::staged-mma::slabs/three_splits",
    "nvidia::register-mma::same_bits/in_32_splits",
    "gfx942::portable::width/k4v4_dim64",
    "gfx942::register-mma::width/k4v4_dim64",
    "gfx942::register-mma::mixed/packed",
    "gfx942::register-mma::number/rising_logits",
    "gfx942::register-mma::number/bf16",
    "gfx942::staged-mma::number/bf16",
    "gfx942::register-mma::recipe/vllm-4bit",
    "gfx950::register-mma::width/k4v4_dim64",
    "gfx950::register-mma::mixed/packed",
    "gfx950::register-mma::number/rising_logits",
    "gfx950::register-mma::protection/uneven_channels",
    "gfx950::register-mma::number/bf16",
    "gfx950::staged-mma::number/bf16",
    "gfx950::staged-mma::width/k4v4_dim64",
    "gfx90a::register-mma::width/k4v4_dim64",
    "nvidia::register-mma::width/k4v4_dim64",
    "nvidia::register-mma::number/rising_logits",
    "nvidia::register-mma::length/4200_in_one_split",
    "nvidia::staged-mma::width/k4v4_dim64",
    "nvidia::staged-mma::protection/uneven_channels",
];

const TIERS: &str = "nvidia::register-mma::tier/both";

fn main() -> io::Result<ExitCode> {
    let mut suite = Suite::without_gpus();
    if !cfg!(feature = "hip") || env::var_os("TURBOQUANT_TEST_COMPILERS").is_none() {
        FEW.into_iter()
            .chain([foreign::NAME, TIERS])
            .for_each(|name| suite.ignore(name, "`cargo xtask compile` sets up its compilers"));
        return Ok(suite.run());
    }
    let _library = stand_in_for_hip()?;
    let wants_all = env::var_os("TURBOQUANT_TEST_INTERPRETED").is_some();
    let clients = [0, 1, 2].map(|card| open(card).device.client());
    let mut left_out = FEW.to_vec();
    // Each card compiles on a thread of its own, so they take turns.
    for case in Case::all() {
        for &routine in Routine::ALL {
            for (label, card, is_emulated) in DEVICES {
                let name = format!("{label}::{routine}::{}", case.name());
                left_out.retain(|few| *few != name);
                if (wants_all || FEW.contains(&&*name))
                    && case.is_for(routine)
                    && routine != Routine::WarpgroupMma
                    && !(is_emulated && routine.is_f32())
                {
                    let mut subject = GpuSubject::new(clients[card].clone(), routine);
                    subject.has_emulated_mma = is_emulated;
                    add_case(&mut suite, name, subject, case.clone());
                }
            }
        }
    }
    assert!(left_out.is_empty(), "there are no such cases: {left_out:?}");
    for (label, card, _) in DEVICES.into_iter().take(if wants_all { 2 } else { 0 }) {
        for plan in other_plans() {
            let mut subject = GpuSubject::new(clients[card].clone(), plan.routine);
            subject.plan = Some(plan);
            add_case(
                &mut suite,
                format!("{label}::plan::{plan}"),
                subject,
                Case::named("protection/uneven_channels").unwrap(),
            );
        }
    }
    let mut nvidia = GpuSubject::new(clients[1].clone(), Routine::RegisterMma);
    nvidia.has_emulated_mma = true;
    suite.test(TIERS, move || {
        nvidia.client.memory_dedicated_allocation((), |()| nvidia.check_tiers().map(drop))
    });
    faults::register(&mut suite);
    foreign::register(&mut suite);
    Ok(suite.run())
}

/// Between them, each size that the tuner tries and no default has.
fn other_plans() -> [AttentionPlan; 5] {
    let plan = |routine, rows, units, tile_tokens, copies, vector_words| {
        let mut plan = AttentionPlan::new(routine, rows, units, tile_tokens)
            .with_copies(copies)
            .with_splits(3);
        plan.vector_words = vector_words;
        plan
    };
    [
        plan(Routine::RegisterMma, 4, 64, 32, 1, 1),
        plan(Routine::RegisterMma, 8, 128, 32, 4, 2),
        plan(Routine::RegisterMma, 16, 256, 32, 8, 1),
        plan(Routine::StagedMma, 32, 128, 32, 1, 4),
        plan(Routine::StagedMma, 64, 256, 64, 1, 4),
    ]
}

fn open(card: usize) -> Gpu {
    let gpu = Gpu::named(&format!("hip:{card}")).unwrap();
    assert!(
        gpu.device.client().properties().identity.fingerprint.contains(CARDS[card].architecture)
    );
    gpu
}

/// In CubeCL's pooled pages, a kernel could leave its buffer unseen.
fn add_case(suite: &mut Suite, name: String, subject: GpuSubject, case: Case) {
    let lack = subject.client.memory_dedicated_allocation((), |()| subject.lacks(&case.setup()));
    match lack.filter(|_| !FEW.contains(&&*name)) {
        Some(reason) => suite.ignore(name, reason),
        None => suite.test(name, move || -> Outcome {
            subject.client.memory_dedicated_allocation((), |()| case.run(&subject)).map(drop)
        }),
    }
}

/// Cargo has built the library beside this program.
fn stand_in_for_hip() -> io::Result<TempDir> {
    let library = |name: &str| format!("{DLL_PREFIX}{name}{DLL_SUFFIX}");
    let (built, folder) =
        (env::current_exe()?.with_file_name(library("turboquant_interpreter")), TempDir::new()?);
    for name in ["amdhip64", "hiprtc"] {
        fs::copy(&built, folder.path().join(library(name)))?;
    }
    // SAFETY: there is no other thread yet.
    unsafe { env::set_var("ROCM_PATH", folder.path()) };
    Ok(folder)
}
