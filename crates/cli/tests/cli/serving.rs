//! `generate --session` and `replay`.

use crate::support::*;
use std::fs;
use tempfile::TempDir;
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.test: a_chat_goes_on_from_its_session, a_smaller_cache_hits_more_often, replay_refuses_what_cannot_run);
}

fn a_chat_goes_on_from_its_session() -> Outcome {
    let folder = TempDir::new()?;
    let path = folder.path().join("chat.safetensors");
    let say = |prompt| {
        let mut command =
            turboquant(["generate", "--device", "cpu", "--max-tokens", "16", "--prompt", prompt]);
        command.arg("--session").arg(&path);
        command
    };
    let first = json(say("My name is Ottoline. Say hello.").args(["--format", "k8v4"]));
    let saved = fs::read(&path)?;
    assert!(refusal(say("Hi").args(["--system", "Be brief."]), 2).contains("--system differs"));
    assert!(fs::read(&path)? == saved);

    let second = json(&mut say("What is my name?"));
    assert!(
        second["text"].as_str().unwrap().contains("Ottoline") && second["format"] == "k8v4",
        "{second}"
    );
    assert!(
        first["cached_tokens"] == 0
            && number(&second["cached_tokens"]) > number(&first["prompt_tokens"])
    );

    fs::write(&path, &saved[..1000])?;
    assert!(refusal(&mut say("Hi"), 2).contains("cut short") && fs::read(&path)? == saved[..1000]);
    Ok(())
}

fn a_smaller_cache_hits_more_often() -> Outcome {
    let flags = [
        "replay", "--device", "cpu", "--format", "dense", "--format", "k4v4", "--memory",
        "44%,150%",
    ];
    let rows = json(&mut turboquant(flags));
    let [dense, quantized, roomy] = [0, 1, 2].map(|row| number(&rows[row]["hit_rate"]));
    assert!(dense < 0.3 && quantized > 0.65 && roomy == quantized, "{rows}");
    assert!((roomy - number(&rows[2]["best_hit_rate"])).abs() < 0.001, "{rows}");
    assert!(
        number(&rows[1]["first_token_seconds"]) > 0.0
            && number(&rows[1]["tokens_per_second"]) > 0.0
    );
    Ok(())
}

fn replay_refuses_what_cannot_run() -> Outcome {
    const HUGE_MODEL: &str = "model = { vocab_size = 16000000, hidden_size = 16000000, \
        intermediate_size = 8, layers = 1, heads = 1, kv_heads = 1, head_dim = 64 }";
    let folder = TempDir::new()?;
    let cases = [
        ("rounds = 0", "35%", "at least 1 of"),
        ("round = 2", "35%", "unknown field `round`"),
        ("own_prefix = 9000000000000000000", "35%", "2^28 tokens in all"),
        ("concurrent = 18446744073709551615", "35%", "`step_tokens` above `concurrent`"),
        ("# rounds = 2", "35%", "it sets nothing"),
        (HUGE_MODEL, "35%", "more than this machine's memory"),
        ("seed = 0", "8%", "a conversation needs room for"),
        ("seed = 0", "1KB", "the pool needs at least"),
    ];
    for (workload, memory, cause) in cases {
        fs::write(folder.path().join("workload"), workload)?;
        let flags = ["replay", "--device", "cpu", "--workload", "workload", "--memory", memory];
        let message = refusal(turboquant(flags).current_dir(folder.path()), 2);
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}
