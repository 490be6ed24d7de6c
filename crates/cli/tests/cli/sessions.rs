//! `generate --session` and `--prompt-file`, on a tiny model.

use crate::support::*;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use turboquant_core::Session;
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.test:
        a_session_knows_its_model_by_content,
        a_session_with_no_fingerprint_is_read_again,
        runs_on_one_session_take_turns,
        an_unwritable_session_is_refused_before_the_model_runs,
        a_reply_that_the_template_rewrites_keeps_the_prompt,
        a_prompt_file_is_read_however_it_was_saved,
    );
}

const LONG: &str = "the first turn of a chat, which is longer than its exact window";

fn generate(folder: impl AsRef<Path>, model: &str) -> Command {
    let mut command =
        turboquant(["generate", "--device", "cpu", "--max-tokens", "24", "--model", model]);
    command.current_dir(folder);
    command
}

fn say(folder: impl AsRef<Path>, model: &str, prompt: &str) -> Command {
    let mut command = generate(folder, model);
    command.args(["--session", "chat", "--prompt", prompt]);
    command
}

fn cached(command: &mut Command) -> usize {
    number(&json(command)["cached_tokens"]) as usize
}

fn a_session_knows_its_model_by_content() -> Outcome {
    let folder = tiny_model();
    json(say(&folder, ".", LONG).args(["--format", "k8v4"]));
    let respelled = json(&mut say(&folder, "./", "a"));
    assert!(
        number(&respelled["cached_tokens"]) > 60.0 && respelled["format"] == "k8v4",
        "{respelled}"
    );

    assert_eq!(cached(say(&folder, ".", "b").args(["--format", "k3v3"])), 0);
    assert_eq!(cached(say(&folder, ".", "c").args(["--dtype", "f16"])), 0);
    let weights = folder.path().join("model.safetensors");
    let mut bytes = fs::read(&weights)?;
    *bytes.iter_mut().nth_back(3).unwrap() ^= 1;
    fs::write(weights, bytes)?;
    let retrained = json(say(&folder, ".", "d").args(["--dtype", "f16"]));
    assert!(retrained["cached_tokens"] == 0 && retrained["format"] == "k3v3", "{retrained}");
    assert!(number(&retrained["prompt_tokens"]) > number(&respelled["prompt_tokens"]));
    Ok(())
}

fn a_session_with_no_fingerprint_is_read_again() -> Outcome {
    let folder = tiny_model();
    let path = folder.path().join("chat");
    json(&mut say(&folder, ".", LONG));
    let mut session = Session::load(&path)?;
    session.note = r#"{"model": ".", "messages": [{"role": "user", "content": "abc"}]}"#.into();
    session.save(&path)?;
    let report = json(&mut say(&folder, ".", "d"));
    assert_eq!([&report["cached_tokens"], &report["prompt_tokens"]], [0, 6]);
    Ok(())
}

fn runs_on_one_session_take_turns() -> Outcome {
    let (folder, prompts) = (tiny_model(), ["from ann", "from bob", "from cy"]);
    let start =
        |prompt| say(&folder, ".", prompt).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    for child in prompts.map(start) {
        assert!(child?.wait()?.success());
    }
    let note = Session::load(folder.path().join("chat"))?.note;
    assert!(prompts.iter().all(|prompt| note.contains(prompt)), "{note}");
    #[cfg(unix)]
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&fs::metadata(folder.path().join("chat"))?) & 0o777,
        0o600
    );
    Ok(())
}

fn an_unwritable_session_is_refused_before_the_model_runs() -> Outcome {
    let folder = tiny_model();
    for path in ["config.json/chat", "."] {
        let message = refusal(generate(&folder, ".").args(["--prompt", "a", "--session", path]), 2);
        assert!(message.contains("cannot write") && !message.contains(" on cpu"), "{message}");
    }
    refusal(&mut say(&folder, "./absent", "a"), 2);
    assert!(!folder.path().join("chat").exists());
    Ok(())
}

fn a_reply_that_the_template_rewrites_keeps_the_prompt() -> Outcome {
    let folder = tiny_model();
    let template =
        "{% for m in messages %}{{ m.content if m.role == 'user' else '**' }}:{% endfor %}";
    fs::write(folder.path().join("chat_template.jinja"), template)?;
    assert_eq!(json(&mut say(&folder, ".", LONG))["tokens"], 24);
    assert_eq!(cached(&mut say(&folder, ".", "a")), LONG.len());
    Ok(())
}

fn a_prompt_file_is_read_however_it_was_saved() -> Outcome {
    let folder = tiny_model();
    let path = folder.path().join("prompt");
    let tokens = |command: &mut Command| {
        let report = json(command);
        (report["prompt_tokens"].clone(), report["token_ids"].clone())
    };
    let expected = tokens(generate(&folder, ".").args(["--prompt", "one\ntwo\n\nwhy?"]));
    let utf16 = "\u{feff}one\r\ntwo\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [b"one\ntwo\n".to_vec(), utf16] {
        fs::write(&path, bytes)?;
        for name in ["prompt", "-"] {
            let mut command = generate(&folder, ".");
            command.args(["--prompt-file", name, "--prompt", "why?"]).stdin(File::open(&path)?);
            assert_eq!(tokens(&mut command), expected);
        }
    }
    let cases =
        [(vec![], "it is empty"), (vec![0xff], "not UTF-8"), (vec![b'a'; 1 << 20], "does not fit")];
    for (bytes, cause) in cases {
        fs::write(&path, bytes)?;
        let message = refusal(generate(&folder, ".").args(["--prompt-file", "prompt"]), 2);
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}
