//! `eval`, `plan` and `search`.

use crate::support::*;
use serde_json::{Value, json};
use std::fs;
use std::process::Command;
use tempfile::TempDir;
use turboquant_kernels::Gpu;
use turboquant_testkit::{Outcome, Suite, register};
use turboquant_verify::HostTensor;

const STORY: &str = include_str!("../../../llama/tests/reference/story.txt");

pub fn register(suite: &mut Suite) {
    register!(suite.test:
        eval_ranks_formats_however_the_text_was_saved,
        eval_scores_recall_and_shows_its_floor,
        eval_fits_a_file_that_generate_loads,
        eval_asks_for_needles_and_last_words,
        eval_refuses_bad_input_before_it_runs,
        plan_counts_tokens_from_any_config,
        search_prints_words,
    );
    register!(suite.on_each_gpu: search_finds_each_vector_on_the_gpu);
}

/// A command in a new folder that has these files.
fn with_files<const N: usize>(
    folder: &TempDir,
    files: &[(&str, &[u8])],
    arguments: [&str; N],
) -> Command {
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    let mut command = turboquant(arguments);
    command.current_dir(folder.path());
    command
}

fn eval(folder: &TempDir, text: &[u8], flags: &str) -> Command {
    let mut command = with_files(folder, &[("text", text)], ["eval", "--device", "cpu"]);
    command.args(flags.split(' '));
    command
}

fn eval_ranks_formats_however_the_text_was_saved() -> Outcome {
    let (folder, flags) = (TempDir::new()?, "--text text --context 96 --windows 1 --format k4v4");
    let rows = json(&mut eval(
        &folder,
        STORY.as_bytes(),
        &format!("{flags} --format turbo2 --format k16v16"),
    ));
    let kl = |row: usize| number(&rows[row]["kl"]);
    assert!(0.0 < kl(0) && kl(0) < 0.01 && kl(1) > 10.0 * kl(0) && kl(2) == 0.0, "{rows}");
    assert!(number(&rows[0]["kl_error"]) < kl(0) && number(&rows[1]["top1"]) < 1.0);
    assert_eq!(
        (&rows[2]["perplexity"], &rows[2]["scored_tokens"]),
        (&rows[2]["exact_perplexity"], &json!(48))
    );
    // 76 coded tokens of 70 bytes, an offset and a direction, 36 exact tokens with a query each, and the balance.
    let bytes = number(&rows[0]["bits_per_value"]) * 96.0 * 128.0 / 8.0;
    assert_eq!(bytes.round(), 76.0 * 70.0 + 256.0 + 36.0 * 384.0 + 144.0);

    let windows = format!("\u{feff}{}", STORY.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(json(&mut eval(&folder, &utf16, flags))[0], rows[0]);
    let dense = json(&mut eval(&folder, STORY.as_bytes(), &format!("{flags} --pre-dequant")));
    assert!(
        (number(&dense[0]["kl"]) / kl(0) - 1.0).abs() < 0.5 && dense[0]["pre_dequant"] == true,
        "{dense}"
    );
    Ok(())
}

fn eval_scores_recall_and_shows_its_floor() -> Outcome {
    let (folder, flags) = (TempDir::new()?, "--recall --context 128 --windows 1 --format turbo3");
    let run = |more: &str| {
        json(&mut eval(&folder, STORY.as_bytes(), &format!("{flags}{more}")))[0].clone()
    };
    let (both, random) = (run(" --text text"), run(""));
    for (row, kl) in [(&both, "kl"), (&both, "recall_kl"), (&random, "recall_kl")] {
        let floor = number(&row[format!("{kl}_floor")]);
        assert!(floor.abs() < 1e-5 && floor != 0.0 && number(&row[kl]) > 0.01, "{row}");
    }
    assert!(both["kl"] != both["recall_kl"] && random["kl"].is_null());
    let exact_prompt = run(" --text text --exact-prompt");
    assert!(
        exact_prompt["kl"] != both["kl"] && number(&exact_prompt["kl"]) > 0.01,
        "{exact_prompt}"
    );
    assert_eq!(
        exact_prompt["exact_perplexity"].as_f64().map(f64::round),
        both["exact_perplexity"].as_f64().map(f64::round)
    );
    Ok(())
}

fn eval_fits_a_file_that_generate_loads() -> Outcome {
    let folder = TempDir::new()?;
    let flags =
        "--text text --context 16 --windows 1 --fit-bits 19.4 --fit-like turbo2 --out fit.toml";
    let rows = json(&mut eval(&folder, STORY.as_bytes(), flags));
    assert_eq!(rows[0]["format"], "fit.toml");
    assert!((19.3..=19.4).contains(&number(&rows[0]["bits_per_value"])), "{rows}");
    let generate = [
        "generate",
        "--device",
        "cpu",
        "--prompt",
        "Hi",
        "--max-tokens",
        "2",
        "--format",
        "fit.toml",
    ];
    assert_eq!(json(&mut with_files(&folder, &[], generate))["format"], "fit.toml");

    let usual = folder.path().join("turboquant-format.toml");
    fs::write(&usual, "mine")?;
    let message = refusal(&mut eval(&folder, STORY.as_bytes(), "--text text --fit-bits 20"), 2);
    assert!(message.contains("name it with --out") && fs::read(usual)? == b"mine", "{message}");
    Ok(())
}

fn eval_asks_for_needles_and_last_words() -> Outcome {
    let folder = TempDir::new()?;
    let formats = "--format k4v4 --format mse1/mse1+sinks=0+window=0+offsets=off";
    let rows =
        json(&mut eval(&folder, &[], &format!("--needle --lengths 128 --depths 0,50 {formats}")));
    assert_eq!(
        rows[0]["needles"][1],
        json!({"length": 128, "depth": 50, "found": true, "exact_found": true})
    );
    assert_eq!(
        [&rows[0]["accuracy"], &rows[1]["accuracy"], &rows[1]["exact_accuracy"]],
        [1.0, 0.0, 1.0]
    );

    let tasks = "--needle --tasks keys,values,variables --questions 3 --lengths 160 --depths 0,50";
    let rows = json(&mut eval(&folder, &[], &format!("{tasks} --format paper-mse2")));
    for (row, task) in rows.as_array().unwrap().iter().zip(["keys", "values", "variables"]) {
        assert_eq!((&row["task"], &row["questions"]), (&json!(task), &json!(4)));
        assert!(number(&row["nats_lost"]) > 2.0 * number(&row["nats_lost_error"]), "{row}");
    }

    let lines = "{\"text\": \"one, two, three, four, five, six\"}\r\n\r\n{\"text\": \"one, two, three, marmalade\\n\"}";
    let rows = json(&mut eval(&folder, lines.as_bytes(), "--last-word text"));
    assert_eq!((&rows[0]["questions"], &rows[0]["accuracy"]), (&json!(2), &json!(0.5)));
    Ok(())
}

fn eval_refuses_bad_input_before_it_runs() -> Outcome {
    let cases = [
        ("--text absent", "absent"),
        ("--text text", "1 windows of 1024 tokens need more text"),
        ("--text text --context 1M", "context of 8192"),
        ("--text text --context 128 --fit-bits 2", "at least 8.95 bits"),
        ("--text text --format absent.toml", "absent.toml"),
        ("--last-word text", "text: line 1"),
        ("--needle --lengths 10", "a haystack of at least"),
    ];
    for (flags, cause) in cases {
        let message = refusal(&mut eval(&TempDir::new()?, STORY.as_bytes(), flags), 2);
        assert!(message.contains(cause) && !message.contains(" on cpu"), "{message}");
    }
    Ok(())
}

fn plan_counts_tokens_from_any_config() -> Outcome {
    let folder = TempDir::new()?;
    let sizes = json!({"model_type": "llama", "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096});
    let config = json!({"model_type": "llava", "text_config": sizes}).to_string();
    let plan = |memory| {
        with_files(
            &folder,
            &[("config.json", config.as_bytes())],
            ["plan", "--model", ".", "--memory", memory],
        )
    };
    let tokens = |rows: &Value, format: &str| {
        rows.as_array().unwrap().iter().find(|row| row["format"] == format).unwrap()["tokens"]
            .clone()
    };
    let rows = json(&mut plan("24 gib"));
    assert_eq!(tokens(&rows, "bf16"), 24 * 8192);
    let (fixed, page) = (32 * 8 * (36 * 768 + 272 + 4), 32 * (8 * (128 * 134 + 512) + 4));
    assert_eq!(tokens(&rows, "k4v4"), ((24u64 << 30) - fixed) / page * 128);
    assert_eq!(tokens(&json(&mut plan("24GB")), "bf16"), 24_000_000_000u64 / 131_072);
    assert!(refusal(&mut plan("24 apples"), 2).contains("such as 512MB"));

    let latent = json!({"model_type": "deepseek_v3", "num_hidden_layers": 61, "num_attention_heads": 128, "hidden_size": 7168, "kv_lora_rank": 512, "qk_rope_head_dim": 64});
    let mut command = plan("24GB");
    std::fs::write(folder.path().join("config.json"), latent.to_string())?;
    let rows = json(&mut command);
    assert_eq!(tokens(&rows, "bf16"), 24_000_000_000u64 / (61 * 1152));
    let per_token = 24e9 / 61.0 / number(&tokens(&rows, "k8v4"));
    assert!((320.0..335.0).contains(&per_token), "{rows}");

    let mut command = plan("24GB");
    std::fs::write(folder.path().join("config.json"), "{\n\"hidden_size\": \"4096\"}")?;
    assert!(refusal(&mut command, 2).contains("expected usize at line 2"));
    Ok(())
}

fn search_prints_words() -> Outcome {
    let files: [(&str, &[u8]); 3] = [
        ("base", b"north 0 1\neast 1 0\nsouth 0 -1\n"),
        ("queries", b"0.2 -1\n"),
        ("wide", b"1 2 3"),
    ];
    let folder = TempDir::new()?;
    let search = |queries| {
        with_files(
            &folder,
            &files,
            ["search", "--device", "cpu", "--base", "base", "--queries", queries],
        )
    };
    assert_eq!(search("queries").output()?.stdout, b"south east north\n");
    assert!(
        refusal(&mut search("wide"), 2)
            .contains("wide: its vectors have 3 values, and the base's 2")
    );
    Ok(())
}

fn search_finds_each_vector_on_the_gpu(gpu: &Gpu) -> Outcome {
    let vectors = HostTensor::normal([1, 1, 40, 200], 1);
    let record = |vector: &[f32]| {
        [200u32.to_le_bytes()]
            .into_iter()
            .chain(vector.iter().map(|value| value.to_le_bytes()))
            .flatten()
            .collect::<Vec<_>>()
    };
    let bytes: Vec<u8> = vectors.data().chunks(200).flat_map(record).collect();
    let flags = [
        "search",
        "--base",
        "a.fvecs",
        "--queries",
        "a.fvecs",
        "--bits",
        "2",
        "--top",
        "1",
        "--device",
        &gpu.label(),
    ];
    let report = json(&mut with_files(&TempDir::new()?, &[("a.fvecs", &bytes)], flags));
    assert_eq!(report["ids"], json!((0..40).map(|id| [id]).collect::<Vec<_>>()));
    assert_eq!(report["bytes_per_vector"], 58);
    Ok(())
}
