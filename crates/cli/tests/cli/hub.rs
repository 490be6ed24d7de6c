//! Downloading, from a stand-in for the Hub on this machine.

use crate::support::*;
use serde_json::json;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.test: a_sharded_model_downloads_once, a_failed_download_says_why);
}

/// Serves a tiny sharded checkpoint to those who have the token: as `owner/tiny`, and as
/// `mirror/tiny` with its revision only in answer to `HEAD`.
fn serve() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().flatten().for_each(answer));
    endpoint
}

fn answer(mut stream: TcpStream) {
    let lines: Vec<String> = BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let file = lines[0].split(' ').nth(1).and_then(|path| path.split("/tiny/resolve/main/").nth(1));
    let tokenizer = json!({"model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}});
    let (status, body) = match file {
        _ if lines[0].contains("/owner/broken/") => (500, None),
        _ if !lines.iter().any(|line| line.ends_with("Bearer secret")) => (401, None),
        Some("tokenizer.json") => (200, Some(tokenizer.to_string().into_bytes())),
        file => match file
            .and_then(|file| fs::read(Path::new("../llama/tests/reference/llama").join(file)).ok())
        {
            Some(body) => (200, Some(body)),
            None => (404, None),
        },
    };
    let body = body.unwrap_or_default();
    let (length, etag) = (body.len(), file.unwrap_or_default());
    let mut headers = format!("content-range: bytes 0-0/{length}\r\ncontent-length: {length}");
    if !lines[0].starts_with("GET /mirror/") {
        headers += &format!("\r\netag: {etag}\r\nx-repo-commit: abc");
    }
    // The client hangs up early when it wants only the headers.
    let _ = write!(stream, "HTTP/1.1 {status} -\r\n{headers}\r\nconnection: close\r\n\r\n")
        .and_then(|()| stream.write_all(&body));
}

fn generate(model: &str, endpoint: &str, home: &TempDir) -> Command {
    let mut command = turboquant([
        "generate",
        "--prompt",
        "Hi",
        "--max-tokens",
        "3",
        "--device",
        "cpu",
        "--model",
        model,
    ]);
    command.env_clear().env("HF_HOME", home.path()).env("HF_ENDPOINT", endpoint);
    command
}

fn a_sharded_model_downloads_once() -> Outcome {
    let (endpoint, home) = (serve(), TempDir::new()?);
    for owner in ["owner", "mirror"] {
        let model = format!("{owner}/tiny");
        let first = json(generate(&model, &endpoint, &home).env("HF_TOKEN", "secret"));
        let snapshot = home.path().join(format!("hub/models--{owner}--tiny/snapshots/abc"));
        assert!(snapshot.join("model-00003-of-00003.safetensors").is_file());
        // Without the token, any request would be refused.
        assert_eq!(json(&mut generate(&model, &endpoint, &home))["token_ids"], first["token_ids"]);
    }
    Ok(())
}

fn a_failed_download_says_why() -> Outcome {
    let (endpoint, home) = (serve(), TempDir::new()?);
    assert!(
        refusal(&mut generate("owner/tiny", &endpoint, &home), 2)
            .contains("HF_TOKEN does not give access")
    );
    assert!(
        refusal(&mut generate("owner/broken", &endpoint, &home), 1)
            .contains("cannot download config.json of owner/broken")
    );
    assert!(
        refusal(generate("owner/tiny", &endpoint, &home).env("HF_HUB_OFFLINE", "1"), 1)
            .contains("HF_HUB_OFFLINE is set")
    );
    Ok(())
}
