//! Downloading, from a stand-in for the Hub.

use crate::mock_hub::{EARLY_BYTES, MockHub, SHARD};
use crate::support::*;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.test:
        a_sharded_model_downloads_once,
        a_download_outlives_faults_of_the_network,
        a_download_that_was_killed_is_finished_by_those_that_wait,
        a_failed_download_says_why,
        a_file_that_the_cache_lacks_is_fetched_or_missed,
        the_token_goes_to_no_other_port,
        the_variables_of_other_clients_are_honoured,
    );
}

/// A user with an empty cache, who wants one owner's model.
struct User {
    hub: MockHub,
    home: TempDir,
    owner: &'static str,
}

impl User {
    fn of(owner: &'static str) -> Self {
        Self { hub: MockHub::start(), home: TempDir::new().unwrap(), owner }
    }

    fn generate(&self) -> Command {
        let model = format!("{}/tiny", self.owner);
        let mut command = turboquant(["generate", "--prompt", "Hi", "--max-tokens", "3"]);
        command.args(["--device", "cpu", "--model", &model]).env_clear();
        command.env("HF_HOME", self.home.path()).env("HF_ENDPOINT", &self.hub.endpoint);
        command.env("HF_TOKEN", "secret").env("HF_HUB_DOWNLOAD_TIMEOUT", "3");
        command
    }

    fn cached(&self, file: &str) -> PathBuf {
        self.home.path().join(format!("hub/models--{}--tiny/snapshots/abc/{file}", self.owner))
    }

    fn has_the_shard(&self) -> bool {
        fs::read(self.cached(SHARD)).is_ok_and(|bytes| Some(bytes) == tiny_model_file(SHARD))
    }
}

fn a_sharded_model_downloads_once() -> Outcome {
    for user in ["owner", "renamed", "moved"].map(User::of) {
        fs::write(user.home.path().join("token"), "\u{feff}secret\r\n")?;
        let first = json(user.generate().env_remove("HF_TOKEN"));
        assert!(user.has_the_shard());
        // With this token, any request would be refused.
        assert_eq!(json(user.generate().env("HF_TOKEN", "wrong"))["token_ids"], first["token_ids"]);
    }
    Ok(())
}

fn a_download_outlives_faults_of_the_network() -> Outcome {
    let faults = [
        ("busy", 0),
        ("cut", EARLY_BYTES),
        ("cut-without-ranges", EARLY_BYTES),
        ("cut-without-length", EARLY_BYTES),
        ("limited", 0),
        ("stalled", EARLY_BYTES),
    ];
    for (owner, resumed_at) in faults {
        let user = User::of(owner);
        json(&mut user.generate());
        assert!(user.has_the_shard(), "{owner}");
        assert_eq!(user.hub.starts(), [0, resumed_at], "{owner}");
    }
    Ok(())
}

fn a_download_that_was_killed_is_finished_by_those_that_wait() -> Outcome {
    let user = User::of("stalled");
    let spawn = || {
        let mut command = user.generate();
        command
            .env("HF_HUB_DOWNLOAD_TIMEOUT", "600")
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
    };
    let (mut first, start) = (spawn()?, Instant::now());
    let partial = user.cached(&format!(".{SHARD}.part"));
    while fs::read(&partial).unwrap_or_default().len() < EARLY_BYTES {
        assert!(start.elapsed() < Duration::from_secs(60), "the download never began");
        std::thread::sleep(Duration::from_millis(10));
    }
    let others = [spawn()?, spawn()?];
    std::thread::sleep(Duration::from_millis(500));
    assert!(!user.cached(SHARD).exists());
    first.kill().and_then(|()| first.wait())?;
    for mut other in others {
        assert!(other.wait()?.success());
    }
    assert!(user.has_the_shard() && !partial.exists());
    assert_eq!(user.hub.starts(), [0, EARLY_BYTES]);
    Ok(())
}

fn a_failed_download_says_why() -> Outcome {
    let cases = [
        ("owner", ["HF_TOKEN", "wrong"], 2, "HF_TOKEN does not give access"),
        ("owner", ["HF_TOKEN", "secret\nsecret"], 1, "is the token whole?"),
        ("owner", ["HF_HUB_OFFLINE", "1"], 1, "HF_HUB_OFFLINE is set"),
        (
            "broken",
            ["HF_TOKEN", ""],
            1,
            "config.json of broken/tiny: the server answered with status 500",
        ),
        ("website", ["HF_TOKEN", ""], 1, "the server names no revision"),
        ("unreachable", ["HF_TOKEN", ""], 1, "cannot download config.json"),
        ("silent", ["HF_HUB_DOWNLOAD_TIMEOUT", "1"], 1, "timeout"),
    ];
    for (owner, [variable, value], code, cause) in cases {
        let user = User::of(owner);
        let message = refusal(user.generate().env(variable, value), code);
        assert!(message.contains(cause) && !message.contains("secret"), "{message}");
    }
    Ok(())
}

fn a_file_that_the_cache_lacks_is_fetched_or_missed() -> Outcome {
    let user = User::of("chatty");
    json(&mut user.generate());
    fs::remove_file(user.cached("chat_template.jinja"))?;
    for [variable, value] in [["HF_HUB_OFFLINE", "1"], ["HF_TOKEN", "wrong"]] {
        let message = refusal(user.generate().env(variable, value), 2);
        assert!(message.contains("the Hub could not be asked"), "{message}");
        json(user.generate().env(variable, value).arg("--raw"));
    }
    json(&mut user.generate());
    assert!(user.cached("chat_template.jinja").exists() && user.hub.starts() == [0]);
    Ok(())
}

fn the_token_goes_to_no_other_port() -> Outcome {
    let (user, storage) = (User::of("linked"), MockHub::start());
    user.hub.link_to(&storage);
    json(&mut user.generate());
    assert!(user.has_the_shard() && storage.starts() == [0]);
    Ok(())
}

fn the_variables_of_other_clients_are_honoured() -> Outcome {
    let (user, proxy) = (User::of("owner"), std::net::TcpListener::bind("127.0.0.1:0")?);
    fs::write(user.home.path().join("elsewhere"), "secret")?;
    let mut command = user.generate();
    command.env_remove("HF_TOKEN").env("HF_TOKEN_PATH", "~/elsewhere");
    command.env("HOME", user.home.path()).env("HF_HOME", "~");
    // This proxy never answers.
    command
        .env("HTTP_PROXY", format!("http://{}", proxy.local_addr()?))
        .env("NO_PROXY", "127.0.0.1");
    json(&mut command);
    assert!(user.has_the_shard());
    Ok(())
}
