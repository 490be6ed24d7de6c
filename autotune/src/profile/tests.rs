use super::sources::SHIPPED;
use super::*;
use crate::{Key, Plan};
use std::fs;
use tempfile::TempDir;
use turboquant_core::{Format, PlanSource};
use turboquant_kernels::StorePlan;

/// Version 1 of the format, which every later release must read.
const STORED: &str = include_str!("../../tests/profiles/version-1.toml");

fn card() -> Identity {
    Identity::new("Card 9", "cuda")
}

fn destination(folder: &TempDir, text: &str) -> Destination {
    let path = folder.path().join("profile.toml");
    fs::write(&path, text).unwrap();
    Destination { path, device: card(), is_users: false }
}

fn entry(batch: usize) -> Entry {
    let key = Key::store(Format::default(), "8/8x128".parse().unwrap(), 1, 4096);
    let (key, plan) = (Key { batch, ..key }, Plan::Store(StorePlan::default()));
    Entry { key, plan, default_us: Some(20.0), best_us: Some(12.5), complete: true }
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
fn the_way_that_a_file_was_saved_does_not_matter() {
    let (folder, expected) = (TempDir::new().unwrap(), Profile::parse(STORED).unwrap());
    let path = folder.path().join("profile.toml");
    let crlf = STORED.replace('\n', "\r\n");
    let reversed =
        |table: &str| table.lines().rev().map(|line| format!("{line} # note\n")).collect();
    let reordered =
        STORED.split("[[entry]]").map(reversed).collect::<Vec<String>>().join("[[entry]]\n");
    let utf16 = format!("\u{feff}{crlf}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [format!("\u{feff}{crlf}").into_bytes(), reordered.into_bytes(), utf16] {
        fs::write(&path, bytes).unwrap();
        assert_eq!(Profile::load(&path, &card()).unwrap(), expected);
        Destination { path: path.clone(), device: card(), is_users: false }
            .save(&entry(2))
            .unwrap();
        assert_eq!(
            Profile::load(&path, &card()).unwrap().entries,
            [&expected.entries[..], &[entry(2)]].concat()
        );
    }
}

#[test]
fn each_fault_is_named() {
    let cases = [
        ("version = 1", "version = 2\nnew = 1", "it has format version 2"),
        ("kernels = 1", "kernels = 0", "it is stale: it was tuned on version 0"),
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
            Profile::parse_for(&STORED.replace(good, bad), &card()).unwrap_err().to_string();
        assert!(fault.contains(cause) && !fault.contains('\n'), "{fault}");
    }
    let twice = STORED.to_owned() + &STORED[STORED.rfind("[[entry]]").unwrap()..];
    assert!(Profile::parse(&twice).unwrap_err().to_string().contains("twice"));
}

#[test]
fn saving_replaces_one_entry_and_keeps_comments() {
    let folder = TempDir::new().unwrap();
    let text = STORED.replace("[[entry]]", "# mine\n[[entry]]").replace("= 4 }", "= 4 } # too");
    let destination = destination(&folder, &text);
    destination.save(&entry(1)).unwrap();
    assert_eq!(
        destination.open().unwrap().entries,
        [Profile::parse(STORED).unwrap().entries[0], entry(1)]
    );
    let saved = fs::read_to_string(&destination.path).unwrap();
    assert_eq!(
        (saved.matches("# mine").count(), saved.matches("# too").count()),
        (2, 1),
        "{saved}"
    );
}

#[test]
fn tuners_at_once_lose_nothing() {
    let folder = TempDir::new().unwrap();
    let destination = &destination(&folder, "");
    std::thread::scope(|scope| {
        for tuner in 0..4 {
            scope.spawn(move || {
                (1..=10).for_each(|key| destination.save(&entry(10 * tuner + key)).unwrap())
            });
        }
    });
    let mut batches: Vec<_> =
        destination.open().unwrap().entries.iter().map(|entry| entry.key.batch).collect();
    batches.sort();
    assert_eq!(batches, Vec::from_iter(1..=40));
}

#[test]
fn a_file_that_cannot_be_added_to_is_never_lost() {
    let (stale, newer) = (
        STORED.replace("kernels = 1", "kernels = 0"),
        STORED.replace("version = 1", "version = 2"),
    );
    let cases = [
        (&*stale, false, true),
        ("notes", true, true),
        ("notes", false, false),
        (&newer, true, false),
    ];
    for (text, is_users, is_set_aside) in cases {
        let folder = TempDir::new().unwrap();
        let destination = Destination { is_users, ..destination(&folder, text) };
        assert_eq!(destination.save(&entry(1)).is_ok(), is_set_aside);
        let kept = if is_set_aside { "profile.toml.old1" } else { "profile.toml" };
        assert_eq!(fs::read_to_string(folder.path().join(kept)).unwrap(), text);
    }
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
    assert_eq!(
        (source("AMD Instinct MI300X", "wgpu"), source("NVIDIA H100 PCIe", "cuda")),
        (None, None)
    );
}
