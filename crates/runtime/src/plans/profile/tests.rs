use super::sources::SHIPPED;
use super::*;
use turboquant_core::PlanSource;

/// Version 1 of the format, which every later release must read.
const STORED: &str = include_str!("../../../tests/profiles/version-1.toml");

fn current() -> String {
    STORED.replace("kernels = 1", &format!("kernels = {KERNEL_VERSION}"))
}

#[test]
fn a_profile_of_older_kernels_keeps_the_plans_that_still_apply() {
    let older = STORED.replace("kernels = 1", "kernels = 0");
    let whole = Profile::parse_for(&older, &card()).unwrap();
    assert_eq!(
        (whole.entries(), whole.left_out, whole.is_current()),
        (Profile::parse(STORED).unwrap().entries(), 0, false)
    );
    let partial =
        Profile::parse_for(&older.replace("register-mma", "a-routine-that-is-gone"), &card())
            .unwrap();
    assert_eq!((partial.entries(), partial.left_out), (&whole.entries()[1..], 1));
}

fn card() -> Identity {
    Identity::new("Card 9", "cuda")
}

#[test]
fn the_stored_format_is_read_whole() {
    let profile = Profile::parse_for(STORED, &card()).unwrap();
    let describe = |entry: &Entry| {
        let Entry { key, plan, default_us, best_us, complete } = entry;
        format!("{key}: {plan} {default_us:?} {best_us:?} {complete}")
    };
    assert_eq!(
        profile.entries.iter().map(describe).collect::<Vec<_>>(),
        [
            "decode k4v4 32/8x128 32x8K: register-mma rows=4 units=128 tile=32 copies=16 vector=2 \
             splits=3 Some(120.5) Some(110.0) true",
            "store k4v4 8/8x128 1x4K: store units=256 vector=2 tables=global cubes=4 None None false",
        ]
    );
}

#[test]
fn each_fault_is_named() {
    let cases = [
        ("version = 1", "version = 2\nnew = 1", "it has format version 2"),
        ("kernels = ", "kernels = 99", "it was tuned on version 99"),
        ("Card 9", "Card", "it is for Card under cuda, and this is Card 9 under cuda"),
        ("\"cuda\"", "\"wgpu\"", "it is for Card 9 under wgpu"),
        ("measured = true", "measured = ", "it is corrupt: line 6"),
        ("splits = 3", "split = 3", "unknown field `split`"),
        ("splits = 3", "splits = -3", "-3"),
        ("batch = 32", "batch = 0", "got 0 of 8192"),
        ("32/8x128", "32/0x128", "got `32/0x128`"),
        ("110.0", "nan", "got NaN"),
        ("\"decode\"", "\"store\"", "unknown field"),
    ];
    for (good, bad, cause) in cases {
        let fault =
            Profile::parse_for(&current().replace(good, bad), &card()).unwrap_err().to_string();
        assert!(fault.contains(cause) && !fault.contains('\n'), "{fault}");
    }
    let twice = STORED.to_owned() + &STORED[STORED.rfind("[[entry]]").unwrap()..];
    assert!(Profile::parse(&twice).unwrap_err().to_string().contains("twice"));
}

#[test]
fn shipped_profiles_are_current_and_say_whether_they_were_measured() {
    for text in SHIPPED {
        let profile = Profile::parse(text).unwrap();
        assert!(!profile.entries.is_empty());
        assert!(profile.entries.iter().all(|entry| entry.best_us.is_some() == profile.measured));
    }
    let source =
        |device, runtime| shipped(&Identity::new(device, runtime)).map(|loaded| loaded.source);
    assert_eq!(
        source("AMD Instinct MI300X VF", "hip"),
        Some(PlanSource::Shipped { measured: false })
    );
    assert_eq!(source("AMD Instinct MI355X", "hip"), Some(PlanSource::Shipped { measured: false }));
    assert_eq!(
        source("NVIDIA H100 80GB HBM3", "cuda"),
        Some(PlanSource::Shipped { measured: true })
    );
    assert_eq!(source("NVIDIA H200", "cuda"), Some(PlanSource::Shipped { measured: true }));
    assert_eq!(
        (source("AMD Instinct MI300X", "wgpu"), source("NVIDIA H100 PCIe", "cuda")),
        (None, None)
    );
}
