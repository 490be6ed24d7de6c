//! Seeded mutations of good input, for each parser here. None may panic, and what is accepted must
//! hold together.

use crate::index::npy;
use std::path::Path;
use turboquant_core::index::Vectors;
use turboquant_core::{ModelFormat, Session};
use turboquant_verify::mutations;

/// Calls `read` on a file of each input, and returns how many it accepted.
fn accepted(
    name: &str,
    inputs: impl Iterator<Item = Vec<u8>>,
    read: impl Fn(&Path) -> bool,
) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    inputs.filter(|bytes| std::fs::write(&path, bytes).is_ok() && read(&path)).count()
}

#[test]
fn a_name_that_parses_prints_as_one_of_the_same_format() {
    let names = mutations(b"qjl3/uniform4+page=64+window=20+seed=5+boundary=k8v4", 1);
    let formats: Vec<ModelFormat> =
        names.flat_map(|name| String::from_utf8_lossy(&name).parse()).collect();
    assert!(
        !formats.is_empty()
            && formats.iter().all(|format| format.to_string().parse().as_ref() == Ok(format))
    );
}

#[test]
fn format_files_never_panic() {
    let files = mutations(include_bytes!("../files/format-1.toml"), 2);
    assert!(
        accepted("a.toml", files, |path| ModelFormat::load(path)
            .is_ok_and(|format| format.layers(3).is_ok()))
            > 0
    );
}

#[test]
fn vector_files_give_whole_vectors_or_an_error() {
    let files = [
        ("a.npy", npy("<f4", "True", "(2, 3)", &[1; 24])),
        ("a.fvecs", [2, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1].repeat(3)),
        ("a.txt", b"2 3\none 1 2 3\ntwo 4 5 6\n".to_vec()),
        ("a.csv", b"# note\n,word,0,1\n0,\"a\",1.5,2\n1,b,3,4\n".to_vec()),
    ];
    for (name, good) in files {
        let read = |path: &Path| {
            let check = |Vectors { dim, values, words, .. }: &Vectors| {
                assert!(
                    values.len().is_multiple_of(*dim)
                        && words.as_ref().is_none_or(|words| words.len() * dim == values.len())
                );
            };
            Vectors::read(path).inspect(check).is_ok()
        };
        assert!(accepted(name, mutations(&good, 3), read) > 0, "{name}");
    }
}

/// Each has a right checksum, so that it gets past that to the checks behind.
#[test]
fn session_headers_never_panic() {
    [("1-own", 4), ("2-own", 5)].into_iter().for_each(fuzz_session);
}

fn fuzz_session((name, layers): (&str, usize)) {
    let good = std::fs::read(format!("../burn/tests/files/session-{name}.safetensors")).unwrap();
    let (header, data) =
        good[8..].split_at(u64::from_le_bytes(*good.first_chunk().unwrap()) as usize);
    let file = |header: Vec<u8>| {
        let content =
            [&(header.len() as u64).to_le_bytes()[..], &header, &data[..data.len() - 4]].concat();
        [&content[..], &crc32fast::hash(&content).to_le_bytes()].concat()
    };
    let read = |path: &Path| {
        Session::load(path).is_ok_and(|session| session.format().layers(layers).is_ok())
    };
    assert!(accepted("session", mutations(header, 4).map(file), read) > 0);
}
