//! A full disk, Ctrl-C, no display, and input without end.

use crate::support::*;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use tempfile::TempDir;
use turboquant_testkit::{Outcome, Suite, register};

const SIGINT: i32 = 2;

pub fn register(suite: &mut Suite) {
    register!(suite.test:
        a_full_disk_is_an_error_and_keeps_the_old_session,
        ctrl_c_keeps_the_old_session,
        input_without_end_is_refused,
        little_memory_aborts_nothing,
        no_display_is_no_error,
    );
}

fn chat(folder: &TempDir, tokens: &str) -> Command {
    let mut command = turboquant(["generate", "--device", "cpu", "--session", "chat"]);
    command.args(["--prompt", "Tell me a long story.", "--max-tokens", tokens]).current_dir(folder);
    command
}

fn wrapped<const N: usize>(wrapper: [&str; N], command: &Command) -> Command {
    let mut outer = Command::new(wrapper[0]);
    outer.args(&wrapper[1..]).arg(command.get_program()).args(command.get_args());
    outer.current_dir(command.get_current_dir().unwrap());
    outer
}

/// Writes past the first 512 bytes of any file then fail, as they do on a full disk.
fn without_room(command: &Command) -> Command {
    wrapped(["sh", "-c", r#"trap "" XFSZ; ulimit -f 1; exec "$@""#, "sh"], command)
}

fn a_full_disk_is_an_error_and_keeps_the_old_session() -> Outcome {
    let folder = TempDir::new()?;
    json(&mut chat(&folder, "1"));
    let saved = fs::read(folder.path().join("chat"))?;
    let output = without_room(&chat(&folder, "1")).arg("--json").output()?;
    let message = String::from_utf8(output.stderr)?;
    assert!(
        output.status.code() == Some(1) && message.contains("cannot write chat: File too large"),
        "{message}"
    );
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&output.stdout)?["tokens"], 1);
    assert!(fs::read(folder.path().join("chat"))? == saved && fs::read_dir(&folder)?.count() == 1);

    let message = refusal(chat(&folder, "1").stdout(File::create("/dev/full")?), 1);
    assert!(message.contains("No space left on device"), "{message}");
    Ok(())
}

fn ctrl_c_keeps_the_old_session() -> Outcome {
    let folder = TempDir::new()?;
    json(&mut chat(&folder, "1"));
    let saved = fs::read(folder.path().join("chat"))?;
    // A test in a shell's background inherits that the signal is ignored.
    let mut command = wrapped(["env", "--default-signal=INT"], &chat(&folder, "2000"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    child.stdout.as_mut().unwrap().read_exact(&mut [0])?;
    Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status()?;
    assert_eq!(child.wait()?.signal(), Some(SIGINT));
    assert!(fs::read(folder.path().join("chat"))? == saved && fs::read_dir(&folder)?.count() == 1);
    Ok(())
}

fn input_without_end_is_refused() -> Outcome {
    let cases = [
        (["plan", "--memory=1GB", "--format=/dev/zero"], "larger than the limit of 64 MiB"),
        (["attend", "--device=cpu", "/dev/zero"], "larger than the limit of 1024 MiB"),
    ];
    for (arguments, cause) in cases {
        let message = refusal(&mut turboquant(arguments), 2);
        assert!(message.contains(cause), "{message}");
    }

    let folder = tiny_model();
    let doubling = "{% set n = namespace(s='x') %}{% for i in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}";
    let endless = "{% for i in range(9999) %}".repeat(3) + &"{% endfor %}".repeat(3);
    for template in [&*endless, doubling] {
        fs::write(folder.path().join("chat_template.jinja"), template)?;
        let flags = ["generate", "--prompt", "Hi", "--device", "cpu", "--model"];
        let message = refusal(turboquant(flags).arg(folder.path()), 2);
        assert!(
            message.contains("the model's chat template failed: engine ran out of fuel"),
            "{message}"
        );
    }
    Ok(())
}

fn little_memory_aborts_nothing() -> Outcome {
    let folder = tiny_model();
    let within = |megabytes: usize, flags: &str| {
        let mut command = turboquant([]);
        command.args(flags.split(' ')).args(["--device", "cpu"]).current_dir(&folder);
        let script = format!(r#"ulimit -d {megabytes}000; exec "$@""#);
        let mut command = wrapped(["sh", "-c", &script, "sh"], &command);
        command.env("RAYON_NUM_THREADS", "2");
        command
    };
    fs::write(folder.path().join("text"), "the road ran on past fields\n".repeat(1 << 20))?;
    let rows = json(&mut within(400, "eval --model . --text text --context 64 --windows 3"));
    assert_eq!(rows[0]["scored_tokens"], 96);

    fs::write(folder.path().join("vectors"), "word 0.125 0.5\n".repeat(8 << 20))?;
    assert!(
        refusal(&mut within(400, "search --base vectors --queries vectors"), 2).contains("memory")
    );

    let matrix = "[[group]]\ntitle = 'A'\non = 'cpu'\nbatches = ['32x32K']\npeers = ['burn']";
    fs::write(folder.path().join("matrix"), matrix)?;
    assert!(refusal(&mut within(400, "bench --matrix matrix"), 1).contains("memory"));
    let results = json(&mut within(900, "bench --matrix matrix"));
    assert!(results["rows"][0]["peers"][0]["time"]["skipped"].is_string(), "{results}");
    Ok(())
}

fn no_display_is_no_error() -> Outcome {
    let mut command = turboquant(["devices"]);
    let output = command.env_remove("XDG_RUNTIME_DIR").env_remove("WAYLAND_DISPLAY").output()?;
    let notes = String::from_utf8(output.stderr)?;
    assert!(output.status.success() && !notes.contains("XDG_RUNTIME_DIR"), "{notes}");
    Ok(())
}
