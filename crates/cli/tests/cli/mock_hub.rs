//! A stand-in for the Hub on this machine. It has one tiny model, and the name of its owner says how
//! the server behaves.

use crate::support::tiny_model_file;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

/// The file that the faults happen to, at its first `GET`.
pub const SHARD: &str = "model-00002-of-00003.safetensors";
/// Its bytes that arrive before the fault.
pub const EARLY_BYTES: usize = 1000;

pub struct MockHub {
    pub endpoint: String,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// Where each `GET` of the shard asked to start.
    starts: Mutex<Vec<usize>>,
    first_start: OnceLock<Instant>,
    /// Another server, to which files are linked.
    storage: Mutex<String>,
}

impl MockHub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { endpoint, shared: Arc::default() };
        let shared = hub.shared.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                std::thread::spawn(move || answer(stream, &shared));
            }
        });
        hub
    }

    pub fn starts(&self) -> Vec<usize> {
        self.shared.starts.lock().unwrap().clone()
    }

    pub fn link_to(&self, storage: &Self) {
        storage.endpoint.clone_into(&mut self.shared.storage.lock().unwrap());
    }
}

fn answer(mut stream: TcpStream, shared: &Shared) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let Some(request) = lines.first() else { return Ok(()) };
    let words: Vec<&str> = request.split([' ', '/']).collect();
    let (is_get, owner, file) = (words[0] == "GET", words[2], words[6]);
    let asked =
        header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let is_first_try = is_get && file == SHARD && {
        let mut starts = shared.starts.lock().unwrap();
        starts.push(asked);
        starts.len() == 1
    };

    let is_early = || shared.first_start.get_or_init(Instant::now).elapsed().as_secs() < 3;

    let template = (file == "chat_template.jinja" && owner == "chatty").then(|| b"Hi".to_vec());
    let mut head = |status: u16, headers: &str| {
        write!(stream, "HTTP/1.1 {status} -\r\n{headers}connection: close\r\n\r\n")
    };
    let body = match (owner, template.or_else(|| tiny_model_file(file))) {
        ("unreachable", _) => return Ok(()),
        ("silent", _) => return wait_for_the_client(stream),
        ("broken", _) => return head(500, ""),
        ("busy", _) if is_first_try => return head(503, ""),
        ("limited", _) if is_get && file == SHARD && is_early() => {
            return head(429, "retry-after: 3\r\n");
        }
        ("linked", Some(body)) => {
            let (storage, size) = (shared.storage.lock().unwrap().clone(), body.len());
            let link = format!("location: {storage}/storage/tiny/resolve/abc/{file}\r\n");
            return head(302, &format!("{link}x-repo-commit: abc\r\nx-linked-size: {size}\r\n"));
        }
        ("storage", _) if header("authorization: ").is_some() => return head(400, ""),
        ("storage", Some(body)) => body,
        ("moved", _) => {
            let host = header("host: ").unwrap();
            return head(
                307,
                &format!("location: http://{host}/owner/tiny/resolve/main/{file}\r\n"),
            );
        }
        ("website", _) => return head(200, ""),
        ("renamed", _) => {
            return head(307, &format!("location: /owner/tiny/resolve/main/{file}\r\n"));
        }
        _ if header("authorization: ") != Some("Bearer secret") => return head(401, ""),
        (_, None) => return head(404, ""),
        (_, Some(body)) => body,
    };
    let (start, length) = (if owner == "cut-without-ranges" { 0 } else { asked }, body.len());
    let headers = format!("content-length: {}\r\n", length - start);
    match (is_get, start) {
        // Mirrors name the revision only here.
        (false, _) => return head(200, &format!("{headers}x-repo-commit: abc\r\n")),
        (true, 0) if owner == "cut-without-length" => head(200, "")?,
        (true, 0) => head(200, &headers)?,
        _ => head(
            206,
            &format!("{headers}content-range: bytes {start}-{}/{length}\r\n", length - 1),
        )?,
    }
    match owner {
        "cut" | "cut-without-ranges" | "cut-without-length" if is_first_try => {
            stream.write_all(&body[..EARLY_BYTES])
        }
        "stalled" if is_first_try => {
            stream.write_all(&body[..EARLY_BYTES])?;
            wait_for_the_client(stream)
        }
        _ => stream.write_all(&body[start..]),
    }
}

fn wait_for_the_client(mut stream: TcpStream) -> io::Result<()> {
    stream.read_to_end(&mut Vec::new()).map(drop)
}
