//! `generate` with its default model, which these tests download.

use crate::support::*;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use tempfile::TempDir;
use turboquant_kernels::Gpu;
use turboquant_testkit::{Outcome, Suite, register};
use turboquant_verify::{compare_vectors, tensor_file};

pub fn register(suite: &mut Suite) {
    register!(suite.test:
        generate_streams_a_reply_with_its_size_and_speed,
        drafts_leave_the_greedy_reply_as_it_is,
        generate_dumps_tensors_that_attend_reads,
        generate_ends_quietly_at_a_closed_pipe,
        generate_names_an_unsupported_architecture,
    );
    register!(suite.on_each_gpu: generate_answers_on_the_gpu, the_models_own_tensors_give_the_cpus_attention);
}

fn ask(device: &str) -> Command {
    generate("What is the capital of France?", device)
}

fn generate(prompt: &str, device: &str) -> Command {
    turboquant(["generate", "--prompt", prompt, "--max-tokens", "12", "--device", device])
}

fn generate_streams_a_reply_with_its_size_and_speed() -> Outcome {
    let output = ask("cpu").output()?;
    let (text, notes) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    assert!(text.contains("Paris"), "{text}");
    assert!(notes.contains("dense in f32") && notes.contains("tokens per second"), "{notes}");

    let report = json(&mut ask("cpu"));
    assert_eq!(report["text"].as_str(), text.strip_suffix('\n'));
    assert_eq!(number(&report["tokens"]) as usize, report["token_ids"].as_array().unwrap().len());

    let long = json(ask("cpu").args(["--prompt-file", "../llama/tests/reference/story.txt"]));
    assert!(2.0 * number(&long["cache_bytes"]) < number(&long["bf16_bytes"]), "{long}");
    Ok(())
}

fn drafts_leave_the_greedy_reply_as_it_is() -> Outcome {
    let story = &include_str!("../../../llama/tests/reference/story.txt")[..600];
    let prompt = format!("Repeat this text word for word.\n\n{story}");
    let copy =
        || turboquant(["generate", "--prompt", &prompt, "--max-tokens", "48", "--device", "cpu"]);
    let (plain, drafted) = (json(&mut copy()), json(copy().arg("--draft")));
    assert_eq!(drafted["token_ids"], plain["token_ids"]);
    assert!(plain["drafts"].is_null() && number(&drafted["drafts"]["accepted"]) > 4.0, "{drafted}");
    Ok(())
}

fn generate_answers_on_the_gpu(gpu: &Gpu) -> Outcome {
    let report = json(&mut ask(&gpu.label()));
    assert!(report["text"].as_str().unwrap().contains("Paris"), "{report}");
    assert_eq!(report["device"], gpu.label());
    Ok(())
}

fn generate_dumps_tensors_that_attend_reads() -> Outcome {
    let folder = TempDir::new()?;
    json(ask("cpu").arg("--dump-qkv").arg(folder.path().join("dump")));
    assert_eq!(std::fs::read_dir(folder.path().join("dump"))?.count(), 30);
    let report = json(
        turboquant(["attend", "--device", "cpu"])
            .arg(folder.path().join("dump/layer_15.safetensors")),
    );
    assert!((1e-4..0.05).contains(&number(&report["relative_error"])), "{report}");
    Ok(())
}

/// `TURBOQUANT_TEST_DUMP` names a folder of dumped layers, for a machine that cannot download.
fn the_models_own_tensors_give_the_cpus_attention(gpu: &Gpu) -> Outcome {
    let folder = TempDir::new()?;
    let dump = std::env::var_os("TURBOQUANT_TEST_DUMP").map_or_else(
        || {
            let story = include_str!("../../../llama/tests/reference/story.txt");
            json(generate(story, "cpu").arg("--dump-qkv").arg(folder.path()));
            folder.path().to_owned()
        },
        PathBuf::from,
    );
    let [file, out] =
        ["in", "out"].map(|name| folder.path().join(name).with_extension("safetensors"));
    let staged = if gpu.capabilities.has_warpgroups {
        "warpgroup-mma"
    } else if gpu.capabilities.geometry.is_some() {
        "staged-mma"
    } else {
        routine_of(gpu)
    };
    let calls = [
        ("00", 2, routine_of(gpu)),
        ("15", 2, routine_of(gpu)),
        ("29", 2, routine_of(gpu)),
        ("15", 96, staged),
    ];
    for (layer, queries, routine) in calls {
        let dumped = dump.join(format!("layer_{layer}.safetensors"));
        let [q, k, v] = tensor_file::read(&dumped, ["q", "k", "v"])?.map(|stored| stored.tensor);
        let last = q.tokens(q.dims()[2] - queries..q.dims()[2]);
        tensor_file::write(&file, &[("q", &last), ("k", &k), ("v", &v)])?;
        let attend = |device| {
            (
                json(turboquant(["attend", "--device", device, "--out"]).args([&out, &file])),
                read_out(&out),
            )
        };
        let label = gpu.label();
        let ((report, on_gpu), (_, on_cpu)) = (attend(&label), attend("cpu"));
        assert_eq!(report["routine"], routine);
        let gap = compare_vectors(&on_gpu, &on_cpu, 1e-2)?;
        println!(
            "layer {layer}, {}: {gap:.1e} from the CPU, {:.1e} from exact",
            report["routine"],
            number(&report["relative_error"])
        );
    }
    Ok(())
}

fn generate_ends_quietly_at_a_closed_pipe() -> Outcome {
    let mut child = ask("cpu").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    drop(child.stdout.take());
    let output = child.wait_with_output()?;
    let notes = String::from_utf8(output.stderr)?;
    assert!(
        output.status.success() && !notes.contains("error") && !notes.contains("panicked"),
        "{notes}"
    );
    Ok(())
}

fn generate_names_an_unsupported_architecture() -> Outcome {
    let folder = TempDir::new()?;
    std::fs::write(folder.path().join("config.json"), r#"{"model_type": "t5"}"#)?;
    let message = refusal(
        turboquant(["generate", "--prompt", "Hi", "--device", "cpu", "--model"]).arg(folder.path()),
        2,
    );
    assert!(message.contains("the architecture `t5` is not supported"), "{message}");
    Ok(())
}
