//! `compile`, `selftest`, and a GPU that is not there.

use crate::support::*;
use serde_json::Value;
use std::fs;
use tempfile::TempDir;
use turboquant_kernels::{Gpu, Runtime};
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.test: compile_writes_source_with_no_gpu, compile_refuses_bad_usage);
    register!(suite.on_each_gpu: selftest_writes_a_report, a_survey_has_all_three_parts_even_if_one_fails);
    if Runtime::Hip.devices().is_empty() {
        register!(suite.test: hip_without_a_card_says_what_is_missing);
    } else {
        suite.ignore("hip_without_a_card_says_what_is_missing", "this machine has one");
    }
}

fn compile_writes_source_with_no_gpu() -> Outcome {
    let folder = TempDir::new()?;
    for (target, extension, mark) in [
        ("SM90", ".cu", "__global__"),
        ("gfx950:xnack-", ".hip", "__hip_bfloat16"),
        ("wgsl", ".wgsl", "@compute"),
    ] {
        let mut command = turboquant([
            "compile",
            "--target",
            target,
            "--heads",
            "2/1x32",
            "--only",
            "decode-store",
            "--out",
        ]);
        let written = json(command.arg(folder.path().join("new")));
        let file = written[0]["file"].as_str().unwrap();
        assert!(written[0]["kernel"] == "decode-store" && file.ends_with(extension), "{written}");
        assert!(fs::read_to_string(file)?.contains(mark));
    }
    Ok(())
}

fn compile_refuses_bad_usage() -> Outcome {
    let folder = TempDir::new()?;
    let file = folder.path().join("file");
    fs::write(&file, "")?;
    let cases = [
        (["gfx1337", "commit"], 2, "expected one of sm_80, sm_90, gfx90a"),
        (["wgsl", "staged"], 2, "wgsl has decode-portable"),
        (["wgsl", "commit"], 1, "cannot write"),
    ];
    for ([target, only], code, cause) in cases {
        let message = refusal(
            turboquant(["compile", "--target", target, "--only", only, "--out"]).arg(&file),
            code,
        );
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}

fn selftest_writes_a_report(gpu: &Gpu) -> Outcome {
    let folder = TempDir::new()?;
    let out = folder.path().join("report.json");
    let selftest = |only| {
        let mut command =
            turboquant(["selftest", "--device", &gpu.label(), "--only", only, "--out"]);
        command.arg(&out);
        command
    };
    let saved = || serde_json::from_slice::<Value>(&fs::read(&out).unwrap()).unwrap();
    // Only the portable routine has this format.
    let report = json(&mut selftest("recipe/paper-qjl3"));
    assert_eq!(
        ["passed", "failed", "skipped"].map(|count| number(&report[count])),
        [1.0, 0.0, 4.0]
    );
    assert_eq!((&report, report["device"].as_str()), (&saved(), Some(&*gpu.name)));
    let mut cases = report["cases"].as_array().unwrap().iter();
    let case = cases.find(|case| case["case"] == "portable/recipe/paper-qjl3").unwrap();
    assert!((1e-9..1e-4).contains(&number(&case["relative_error"])), "{report}");
    assert!(refusal(&mut selftest("no such case"), 2).contains("can run no case"));

    let output = selftest("portable/number/zeros").args(["--timeout", "0.001"]).output()?;
    assert_eq!(output.status.code(), Some(1));
    assert!(saved()["cases"][0]["reason"].as_str().unwrap().contains("had not ended"));
    Ok(())
}

fn a_survey_has_all_three_parts_even_if_one_fails(gpu: &Gpu) -> Outcome {
    let folder = TempDir::new()?;
    let [out, matrix, own] =
        ["survey.json", "matrix.toml", "own"].map(|name| folder.path().join(name));
    let survey = |cases, budget| {
        let mut command = turboquant([
            "survey",
            "--device",
            &gpu.label(),
            "--heads",
            "2/1x32",
            "--cases",
            cases,
            "--budget",
            budget,
        ]);
        command
            .arg("--out")
            .arg(&out)
            .arg("--matrix")
            .arg(&matrix)
            .env("TURBOQUANT_PROFILE_DIR", &own);
        command
    };
    assert!(refusal(&mut survey("", "1"), 2).contains("matrix.toml") && !out.exists());

    fs::write(&matrix, "[[group]]\ntitle = 'A'\nheads = ['2/1x32']\nbatches = ['1x500']")?;
    let printed = json(&mut survey("portable/number/zeros", "120"));
    assert_eq!(printed, serde_json::from_slice::<Value>(&fs::read(&out)?)?);
    assert_eq!(number(&printed["selftest"]["passed"]), 1.0);
    assert!(printed["profile"].as_str().unwrap().contains("measured = true") && !own.exists());
    assert!(
        printed["bench"]["rows"][0]["plan_source"].as_str().unwrap().contains("profile.toml"),
        "{printed}"
    );

    assert_eq!(survey("no such case", "0.001").output()?.status.code(), Some(1));
    let saved: Value = serde_json::from_slice(&fs::read(&out)?)?;
    assert!(saved["failures"][0]["said"].to_string().contains("can run no case"), "{saved}");
    assert!(
        saved["selftest"].is_null() && saved["bench"]["rows"][0]["time"]["measured"].is_object()
    );
    Ok(())
}

fn hip_without_a_card_says_what_is_missing() -> Outcome {
    let message = refusal(&mut turboquant(["selftest", "--device", "hip"]), 2);
    let cause =
        if Runtime::Hip.is_built() { "it needs an AMD GPU and ROCm" } else { "`--features hip`" };
    assert!(message.contains(cause), "{message}");
    Ok(())
}
