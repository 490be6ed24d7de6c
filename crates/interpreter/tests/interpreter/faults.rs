//! A case must fail when its kernels are spoiled. Each test runs one with a disassembler that edits what it prints.

use std::process::Command;
use std::{env, fs};
use tempfile::TempDir;
use turboquant_interpreter::DISASSEMBLER;
use turboquant_testkit::{Outcome, Suite};

const CASE: &str = "gfx942::register-mma::width/k4v4_dim64";

/// A name, a script for `sed`, and what the failure says.
const FAULTS: [(&str, &str, &str); 6] = [
    ("an_unknown_opcode", "s/v_mul_f32/v_mull_f32/", "unknown instruction: v_mull_f32"),
    ("a_read_before_its_wait", r"s/vmcnt\(0\)/vmcnt(1)/", "before the s_waitcnt"),
    (
        "a_load_out_of_bounds",
        r"s/(global_load_dword.* off) +\/\//\1 offset:-4096 \/\//",
        "out of bounds of every allocation",
    ),
    (
        "a_write_out_of_lds",
        r"s/(ds_write_b[0-9]+ [^/]*) offset:[0-9]+/\1 offset:65532/",
        "out of bounds of LDS",
    ),
    ("a_missing_barrier", "s/s_barrier/s_nop 0/", "no barrier between"),
    ("swapped_mfma_operands", r"s/(v_mfma[^,]+), ([^,]+), ([^,]+),/\1, \3, \2,/", "relative error"),
];

pub fn register(suite: &mut Suite) {
    for (name, edit, cause) in FAULTS {
        suite.test(format!("fails_on::{name}"), move || fails(edit, cause));
    }
}

fn fails(edit: &str, cause: &str) -> Outcome {
    let (folder, path) = (TempDir::new()?, env::var("PATH")?);
    let script = folder.path().join(DISASSEMBLER);
    fs::write(
        &script,
        format!("#!/bin/sh\nPATH=\"$OWN_PATH\"\n{DISASSEMBLER} \"$@\" | sed -E \"$EDIT\"\n"),
    )?;
    #[cfg(unix)]
    fs::set_permissions(&script, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    let output = Command::new(env::current_exe()?)
        .args(["--exact", CASE])
        .env("PATH", format!("{}:{path}", folder.path().display()))
        .envs([("OWN_PATH", &*path), ("EDIT", edit)])
        .env_remove("TURBOQUANT_TEST_INTERPRETED")
        .output()?;
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(!output.status.success() && printed.contains(cause), "{printed}");
    Ok(())
}
