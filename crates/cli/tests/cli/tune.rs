use crate::support::*;
use serde_json::Value;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use tempfile::TempDir;
use turboquant_kernels::Gpu;
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.test: tune_refuses_bad_usage);
    register!(suite.on_each_gpu:
        a_tuned_profile_is_kept_checked_and_used,
        tuners_at_once_or_killed_lose_nothing,
        tune_takes_a_models_heads_and_keeps_to_its_budget,
    );
}

/// A user who has no profiles yet.
struct User<'a> {
    folder: TempDir,
    gpu: &'a Gpu,
}

impl<'a> User<'a> {
    fn new(gpu: &'a Gpu) -> Self {
        Self { folder: TempDir::new().unwrap(), gpu }
    }

    fn run<const N: usize>(&self, arguments: [&str; N]) -> Command {
        let mut command = turboquant(arguments);
        command.args(["--device", &self.gpu.label()]).env_remove("TURBOQUANT_PROFILE");
        command.env("TURBOQUANT_PROFILE_DIR", self.file("profiles"));
        command
    }

    fn tune_decode(&self, batches: &str, budget: &str) -> Command {
        let mut command =
            self.run(["tune", "--heads", "2/1x32", "--call", "decode", "--context", "512"]);
        command.args(["--batch", batches, "--budget", budget]);
        command
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn profile(&self) -> PathBuf {
        fs::read_dir(self.file("profiles")).unwrap().next().unwrap().unwrap().path()
    }

    /// The benchmark's row of a decode, and its warnings.
    fn bench(&self, batch: &str, named: Option<&Path>) -> (Value, Vec<String>) {
        let matrix =
            format!("[[group]]\ntitle = 'A'\nheads = ['2/1x32']\nbatches = ['{batch}', '{batch}']");
        fs::write(self.file("matrix.toml"), matrix).unwrap();
        let mut command = self.run(["bench", "--json"]);
        command
            .arg("--matrix")
            .arg(self.file("matrix.toml"))
            .envs(named.map(|path| ("TURBOQUANT_PROFILE", path)));
        let output = command.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{said}");
        let warnings = said.lines().filter(|line| line.starts_with("warning")).map(str::to_owned);
        (
            serde_json::from_slice::<Value>(&output.stdout).unwrap()["rows"][0].clone(),
            warnings.collect(),
        )
    }
}

fn keys(table: &Value) -> Vec<&str> {
    table.as_array().unwrap().iter().map(|row| row["key"].as_str().unwrap()).collect()
}

fn a_tuned_profile_is_kept_checked_and_used(gpu: &Gpu) -> Outcome {
    let user = User::new(gpu);
    let table = json(&mut user.tune_decode("1", "10"));
    assert_eq!(keys(&table), ["decode k4v4 2/1x32 1x512"]);
    assert!(
        0.0 < number(&table[0]["best_us"])
            && number(&table[0]["best_us"]) <= number(&table[0]["default_us"])
    );

    // No heuristic gives 96 units.
    let (path, units) = (user.profile(), "units = 96, tile_tokens = 32, ");
    let text = fs::read_to_string(&path)?.replace("complete = false", "complete = true");
    let text =
        [&text[..text.find("units").unwrap()], units, &text[text.find("table_copies").unwrap()..]]
            .concat();
    fs::write(&path, &text)?;
    let kept = json(&mut user.tune_decode("1", "10"));
    let checked = json(&mut user.run(["tune", "--check"]));
    assert_eq!(fs::read_to_string(&path)?, text);
    assert_eq!(
        (&kept[0]["best_us"], &kept[0]["plan"]),
        (&table[0]["best_us"], &checked[0]["plan"])
    );
    assert!(number(&checked[0]["best_us"]) > 0.0);

    let (row, warnings) = user.bench("1x500", None);
    assert_eq!((&row["plan"], warnings.len()), (&kept[0]["plan"], 0));
    let named = user.file("named.toml");
    fs::write(&named, text.replace("units = 96", "units = 160"))?;
    let (neighbour, _) = user.bench("3x2K", Some(&named));
    assert!(neighbour["plan"].as_str().unwrap().contains("units=160"), "{neighbour}");

    let faults = [
        (text[..text.find("splits").unwrap()].to_owned(), "corrupt"),
        (text.replace("kernels = ", "kernels = 9"), "these are the older version"),
        (text.replace("device = \"", "device = \"Other "), "it is for Other"),
        (text.replace("units = 96", "units = 97"), "a multiple of 32 units"),
    ];
    for (text, cause) in faults {
        fs::write(&named, text)?;
        let (fallen_back, warnings) = user.bench("1x500", Some(&named));
        assert_eq!(fallen_back["plan_source"], format!("the user's profile {}", path.display()));
        assert!(
            matches!(&warnings[..], [one] if one.contains("named.toml") && one.contains(cause)),
            "{warnings:?}"
        );
    }
    assert!(
        refusal(user.run(["tune"]).arg("--check").arg(&named), 1)
            .contains("a multiple of 32 units")
    );
    fs::write(&named, "my notes")?;
    assert!(
        refusal(user.tune_decode("1", "1").arg("--out").arg(&named), 2)
            .contains("named.toml: it is corrupt")
    );
    assert_eq!(fs::read_to_string(&named)?, "my notes");
    Ok(())
}

fn tuners_at_once_or_killed_lose_nothing(gpu: &Gpu) -> Outcome {
    let user = User::new(gpu);
    let mut whole =
        user.tune_decode("1", "2").stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let mut killed =
        user.tune_decode("2,3,4,6,8,12,16,24,32", "30").stderr(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(killed.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("[1/9")));
    killed.kill()?;
    assert!(!killed.wait()?.success() && whole.wait()?.success());
    let table = json(&mut user.run(["tune", "--check"]));
    for key in ["decode k4v4 2/1x32 1x512", "decode k4v4 2/1x32 2x512"] {
        assert!(keys(&table).contains(&key), "{table}");
    }
    Ok(())
}

fn tune_takes_a_models_heads_and_keeps_to_its_budget(gpu: &Gpu) -> Outcome {
    let user = User::new(gpu);
    let config = r#"{"model_type": "llama", "vocab_size": 99, "hidden_size": 64, "intermediate_size": 64,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}"#;
    fs::write(user.file("config.json"), config)?;
    let tune = |budget, calls| {
        let mut command = user.run([
            "tune",
            "--context",
            "200",
            "--batch",
            "1",
            "--budget",
            budget,
            "--call",
            calls,
        ]);
        json(
            command
                .arg("--model")
                .arg(user.folder.path())
                .arg("--out")
                .arg(user.file("new/out.toml")),
        )
    };
    // The first key is always timed, and there is no time for another.
    let table = tune("0.001", "prefill,decode,store");
    assert_eq!(
        (keys(&table), &table[0]["complete"]),
        (vec!["store k4v4 1/1x32 1x256"], &false.into())
    );
    assert!(keys(&tune("2", "prefill"))[0].starts_with("prefill k4v4 2/1x32 1x256 q"));
    assert_eq!(fs::read_to_string(user.file("new/out.toml"))?.matches("[[entry]]").count(), 2);

    let cases: [(&[&str], &str); 4] = [
        (&["--batch", "0"], "expected a batch of at least 1"),
        (&["--context", "99999M"], "of 1 to 16777216 tokens"),
        (&["--call", "prefill", "--queries", "4"], "there is nothing to tune"),
        (&["--check", "absent.toml"], "absent.toml: there is no such file"),
    ];
    for (flags, cause) in cases {
        let message = refusal(user.run(["tune"]).args(flags), 2);
        assert!(message.contains(cause), "{message}");
    }
    assert!(!user.file("profiles").exists());
    Ok(())
}

fn tune_refuses_bad_usage() -> Outcome {
    let cases = [
        (["--device", "cpu"], "the CPU has no plans to tune"),
        (["--budget", "0"], "seconds above 0"),
        (["--budget", "nan"], "seconds above 0"),
        (["--heads", "7/2x64"], "divide among the KV heads"),
        (["--heads", "8/2x63"], "even head dim"),
        (["--context", "8G"], "such as 500, 8K or 1M"),
        (["--call", "merge"], "expected one of `store`, `decode`, `prefill`"),
    ];
    for (flags, cause) in cases {
        let message = refusal(turboquant(["tune"]).args(flags), 2);
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}
