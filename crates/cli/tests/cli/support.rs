use safetensors::SafeTensors;
use serde_json::Value;
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;
use turboquant_core::Precision;
use turboquant_kernels::Gpu;

/// `TURBOQUANT_BIN` is for tests that were built on one machine and are run on another.
pub fn turboquant<const N: usize>(arguments: [&str; N]) -> Command {
    let mut command = Command::new(
        std::env::var_os("TURBOQUANT_BIN").unwrap_or(env!("CARGO_BIN_EXE_turboquant").into()),
    );
    command.args(arguments);
    command
}

/// A file of a tiny sharded checkpoint, whose tokenizer has one token.
pub fn tiny_model_file(name: &str) -> Option<Vec<u8>> {
    if name == "tokenizer.json" {
        return Some(
            br#"{"model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}}"#.into(),
        );
    }
    std::fs::read(Path::new("../llama/tests/reference/llama").join(name)).ok()
}

/// A folder with a tiny model, whose tokens are lower-case letters, digits and a few signs.
pub fn tiny_model() -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in std::fs::read_dir("../llama/tests/reference/qwen3").unwrap().flatten() {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let letters = ('a'..='z').chain(" \n?0123456789.,:;!+-*/".chars());
    let vocab: serde_json::Map<_, _> =
        letters.zip(0..).map(|(letter, id)| (letter.into(), id.into())).collect();
    let model = serde_json::json!({"type": "BPE", "vocab": vocab, "merges": []});
    let tokenizer = serde_json::json!({"model": model, "decoder": {"type": "Fuse"}});
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    folder
}

/// The result of a command that succeeds.
#[track_caller]
pub fn json(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The message of a command that fails with `code`, and prints no result.
#[track_caller]
pub fn refusal(command: &mut Command, code: i32) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(code), 0), "{message}");
    assert!(!message.contains("panicked"), "{message}");
    message
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// The tensor that `attend --out` wrote.
pub fn read_out(path: &Path) -> Vec<f32> {
    let bytes = std::fs::read(path).unwrap();
    Precision::F32
        .from_bytes(SafeTensors::deserialize(&bytes).unwrap().tensor("out").unwrap().data())
}

/// The routine that `k4v4` must get.
pub fn routine_of(gpu: &Gpu) -> &'static str {
    if gpu.capabilities.geometry.is_some() {
        "register-mma"
    } else if gpu.capabilities.has_subgroups {
        "subgroup"
    } else {
        "portable"
    }
}
