use crate::support::*;
use serde_json::Value;
use std::fs;
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;
use turboquant_kernels::Gpu;
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.test:
        the_cpus_results_are_saved_and_reported,
        bench_refuses_bad_matrices,
        results_of_version_1_open,
        the_docs_show_the_saved_results,
    );
    register!(suite.on_each_gpu: a_gpu_checks_and_times_each_kind_of_work);
}

fn bench(folder: &TempDir, device: &str, groups: &[&str]) -> Command {
    let group = |group: &&str| format!("[[group]]\ntitle = 'A'\nheads = ['2/1x32']\n{group}\n");
    let path = folder.path().join("matrix.toml");
    fs::write(&path, groups.iter().map(group).collect::<String>()).unwrap();
    let mut command =
        turboquant(["bench", "--python", "absent-python", "--device", device, "--matrix"]);
    command.arg(path);
    command
}

#[track_caller]
fn assert_timed(outcome: &Value) {
    assert!(outcome["measured"].is_object(), "{outcome}");
    let times = ["low_us", "median_us", "high_us"].map(|name| number(&outcome["measured"][name]));
    assert!(times[0] > 0.0 && times.is_sorted(), "{outcome}");
}

fn a_gpu_checks_and_times_each_kind_of_work(gpu: &Gpu) -> Outcome {
    let groups = [
        "batches = ['2x300']\npeers = ['pytorch']",
        "batches = ['1x900+2x40']",
        "batches = ['2x300']\nwork = 'step'",
        "batches = ['2x300']\nwork = 'prefill'\nqueries = [40]",
        "batches = ['3x300']\nwork = 'mixed'\nqueries = [40]",
        "batches = ['2x300']\nwork = 'store'",
    ];
    let results = json(bench(&TempDir::new()?, &gpu.label(), &groups).args(["--jobs", "3"]));
    let rows = results["rows"].as_array().unwrap();
    assert_eq!((results["device"].as_str(), rows.len()), (Some(&*gpu.name), 6));
    rows.iter().for_each(|row| assert_timed(&row["time"]));
    assert!(rows[..5].iter().all(|row| (1e-9..1e-2).contains(&number(&row["relative_error"]))));
    assert!(
        rows[0]["peers"][0]["time"]["skipped"]
            .as_str()
            .unwrap()
            .contains("cannot start `absent-python`")
    );
    Ok(())
}

fn the_cpus_results_are_saved_and_reported() -> Outcome {
    let folder = TempDir::new()?;
    let [saved, page, chart] =
        ["cpu.json", "page.md", "chart.svg"].map(|name| folder.path().join(name));
    let group = "on = 'cpu'\nbatches = ['2x300']\nformats = ['k4v4', 'k3v3']\npeers = ['burn']\naged = 'k2v2'\n\
        model = { layers = 2, hidden_size = 64, intermediate_size = 64, vocab_size = 99 }";
    let mut results = json(bench(&folder, "cpu", &[group]).arg("--out").arg(&saved));
    assert_eq!(results, serde_json::from_slice::<Value>(&fs::read(&saved)?)?);
    let row = &mut results["rows"][1];
    [&row["time"], &row["peers"][0]["time"], &row["model"]["quantized"], &row["model"]["dense"]]
        .into_iter()
        .for_each(assert_timed);
    assert_eq!(row["model"]["aged"]["format"], "k3v3+aged=k2v2");
    assert_timed(&row["model"]["aged"]["pooled"]);

    let timing = |time: f64| serde_json::json!({"low_us": time - 1.0, "median_us": time, "high_us": time + 1.0});
    (row["time"]["measured"], row["peers"][0]["time"]["measured"]) = (timing(20.0), timing(50.0));
    fs::write(&saved, results.to_string())?;
    fs::write(&page, "Before\n<!-- report:headline -->\nold\n<!-- /report -->\nAfter\n")?;
    let report = || {
        let mut command = turboquant(["report"]);
        command.arg(folder.path()).arg("--update").arg(&page).arg("--chart").arg(&chart);
        command
    };
    let printed = String::from_utf8(report().output()?.stdout)?;
    assert!(printed.contains("20.0 ± 1.0") && printed.contains("| AMD GPUs |"), "{printed}");
    let end =
        "| decode 2x300, heads 2/1x32, k3v3 | 20.0 | 50.0 | 2.50× |\n<!-- /report -->\nAfter\n";
    assert!(fs::read_to_string(&page)?.ends_with(end));
    assert!(fs::read_to_string(&chart)?.contains("2.50×"));

    results["device"] = "a]]>\u{1b}\n<b>|`".into();
    fs::write(&saved, results.to_string())?;
    json(&mut report());
    assert!(fs::read_to_string(&page)?.contains(r"| a\]\]\>  \<b\>\|\`"));
    assert!(fs::read_to_string(&chart)?.contains("on a]]&gt;  &lt;b&gt;|`"));

    assert!(refusal(report().arg(&saved), 2).contains("another file already has the results"));
    fs::write(&page, "<!-- report:times -->\nmine\n")?;
    assert!(refusal(&mut report(), 2).contains("has no `<!-- /report -->`"));
    assert!(fs::read_to_string(&page)?.ends_with("mine\n"));
    for (text, cause) in
        [("{\"version\": 2}", "of version 1, got 2"), ("[", "it is not a result file")]
    {
        fs::write(&saved, text)?;
        assert!(refusal(&mut report(), 2).contains(cause));
    }
    Ok(())
}

fn bench_refuses_bad_matrices() -> Outcome {
    let cases = [
        ("batches = ['32']", "expected a batch such as 32x8K"),
        ("batches = ['0x8K']", "got 0 of 8192"),
        ("batches = []", "at least one batch"),
        ("batch = ['1x1K']", "unknown field `batch`"),
        ("batches = ['1x1K']\nqueries = [17]", "expected 1 to 16 queries"),
        ("batches = ['2x1K']\nwork = 'mixed'", "expected a chunk of more than 16 queries"),
        ("batches = ['1x1K+1x2K']\nwork = 'store'", "only a decode can have a ragged batch"),
        ("batches = ['1x1K']\nformats = ['k4v5']", "did you mean `k4v4`"),
        ("batches = ['1x1K']", "none of the groups to run has `on = \"cpu\"`"),
    ];
    for (group, cause) in cases {
        let message = refusal(&mut bench(&TempDir::new()?, "cpu", &[group]), 2);
        assert!(message.contains(cause), "{message}");
    }
    assert!(
        refusal(&mut turboquant(["bench", "--only", "Decoder"]), 2).contains("no group `Decoder`")
    );
    Ok(())
}

fn results_of_version_1_open() -> Outcome {
    let output = turboquant(["report", "tests/files/results-1.json"]).output()?;
    let report = String::from_utf8(output.stdout)?;
    for figure in ["108.2 ± 0.2", "3.13×", "| 16.46 | 972 |"] {
        assert!(report.contains(figure), "{figure} is not in {report}");
    }
    // A cell may be of a routine that is no more.
    let folder = TempDir::new()?;
    let (file, stored) =
        (folder.path().join("results.json"), include_str!("../files/results-1.json"));
    fs::write(&file, stored.replacen(r#""plan":"#, r#""routine": "cooperative", "plan":"#, 1))?;
    let report = String::from_utf8(turboquant(["report"]).arg(file).output()?.stdout)?;
    assert!(report.contains("decode 32x8K, cooperative | 108.2"), "{report}");
    Ok(())
}

fn the_docs_show_the_saved_results() -> Outcome {
    let (root, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."), TempDir::new()?);
    let text = |path: &Path| fs::read_to_string(path).map(|text| text.replace("\r\n", "\n"));
    let copy = folder.path().join("copy");
    let files = [
        ("benches/results", "--update", "README.md"),
        ("benches/results", "--update", "docs/performance.md"),
        ("benches/results", "--chart", "docs/speed.svg"),
        ("benches/results", "--update", "docs/reference/matrix.md"),
        ("benches/results/pytorch", "--update", "docs/pytorch.md"),
    ];
    for (results, flag, file) in files {
        fs::copy(root.join(file), &copy)?;
        json(turboquant(["report", results, flag]).arg(&copy).current_dir(&root));
        assert!(
            text(&copy)? == text(&root.join(file))?,
            "run `turboquant report {results} {flag} {file}`"
        );
    }
    Ok(())
}
