//! Writing files whole.
#![cfg(unix)]

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use turboquant_core::file::{write_private, write_whole};

#[test]
fn a_new_private_file_is_its_owners_and_an_old_one_keeps_its_permissions() {
    let folder = tempfile::tempdir().unwrap();
    let [private, usual, plain] = ["a", "b", "c"].map(|name| folder.path().join(name));
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    write_private(&private, "1").and(write_whole(&usual, "1")).and(fs::write(&plain, "1")).unwrap();
    assert_eq!([mode(&private), mode(&usual)], [0o600, mode(&plain)]);
    fs::set_permissions(&private, fs::Permissions::from_mode(0o640)).unwrap();
    write_private(&private, "2").unwrap();
    assert_eq!((mode(&private), fs::read_dir(&folder).unwrap().count()), (0o640, 3));
}

#[test]
fn a_link_stays_a_link_before_its_file_is_made() {
    let folder = tempfile::tempdir().unwrap();
    let [link, circle] = ["link", "circle"].map(|name| folder.path().join(name));
    symlink("new/file", &link).and(symlink("circle", &circle)).unwrap();
    write_whole(&link, "1").unwrap();
    assert!(link.is_symlink() && fs::read(folder.path().join("new/file")).unwrap() == b"1");
    assert!(write_whole(&circle, "1").unwrap_err().to_string().contains("circle"));
}
