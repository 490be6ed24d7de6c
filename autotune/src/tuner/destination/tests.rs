use super::*;
use tempfile::TempDir;
use turboquant_core::Format;
use turboquant_kernels::StorePlan;
use turboquant_runtime::plans::Key;

fn stored() -> String {
    include_str!("../../../../crates/runtime/tests/profiles/version-1.toml")
        .replace("kernels = 1", &format!("kernels = {KERNEL_VERSION}"))
}

fn card() -> Identity {
    Identity::new("Card 9", "cuda")
}

fn destination(folder: &TempDir, text: &str) -> Destination {
    let path = folder.path().join("profile.toml");
    fs::write(&path, text).unwrap();
    Destination { path, device: card(), is_users: false }
}

fn entry(batch: usize) -> Entry {
    let mut key = Key::store(Format::default(), "8/8x128".parse().unwrap(), 1, 4096);
    key.batch = batch;
    Entry::timed(key, Plan::Store(StorePlan::default()), 20.0, 12.5, true)
}

#[test]
fn the_way_that_a_file_was_saved_does_not_matter() {
    let (folder, expected) = (TempDir::new().unwrap(), Profile::parse(&stored()).unwrap());
    let path = folder.path().join("profile.toml");
    let crlf = stored().replace('\n', "\r\n");
    let reversed =
        |table: &str| table.lines().rev().map(|line| format!("{line} # note\n")).collect();
    let reordered =
        stored().split("[[entry]]").map(reversed).collect::<Vec<String>>().join("[[entry]]\n");
    let utf16 = format!("\u{feff}{crlf}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [format!("\u{feff}{crlf}").into_bytes(), reordered.into_bytes(), utf16] {
        fs::write(&path, bytes).unwrap();
        assert_eq!(Profile::load(&path, &card()).unwrap(), expected);
        Destination { path: path.clone(), device: card(), is_users: false }
            .save(&entry(2))
            .unwrap();
        assert_eq!(
            Profile::load(&path, &card()).unwrap().entries(),
            [expected.entries(), &[entry(2)]].concat()
        );
    }
}

#[test]
fn saving_replaces_one_entry_and_keeps_comments() {
    let folder = TempDir::new().unwrap();
    let text = stored().replace("[[entry]]", "# mine\n[[entry]]").replace("= 4 }", "= 4 } # too");
    let destination = destination(&folder, &text);
    destination.save(&entry(1)).unwrap();
    assert_eq!(
        destination.open().unwrap().entries(),
        [Profile::parse(&stored()).unwrap().entries()[0], entry(1)]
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
        destination.open().unwrap().entries().iter().map(|entry| entry.key.batch).collect();
    batches.sort();
    assert_eq!(batches, Vec::from_iter(1..=40));
}

#[test]
fn a_file_that_cannot_be_added_to_is_never_lost() {
    let (stale, newer) = (
        stored().replace(&format!("kernels = {KERNEL_VERSION}"), "kernels = 0"),
        stored().replace("version = 1", "version = 2"),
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
