//! A stand-in for the Hub on this machine. It has one tiny model, and the name of its owner says how
//! the server behaves.

use crate::support::tiny_model_file;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

/// The file that the faults happen to, at its first `GET`.
pub const SHARD: &str = "model-00002-of-00003.safetensors";
/// Its bytes that arrive before the fault.
pub const EARLY_BYTES: usize = 1000;

pub struct MockHub {
    pub endpoint: String,
    /// Where each `GET` of the shard asked to start.
    starts: Arc<Mutex<Vec<usize>>>,
}

impl MockHub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { endpoint, starts: Arc::default() };
        let starts = hub.starts.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let starts = starts.clone();
                std::thread::spawn(move || answer(stream, &starts));
            }
        });
        hub
    }

    pub fn starts(&self) -> Vec<usize> {
        self.starts.lock().unwrap().clone()
    }
}

fn answer(mut stream: TcpStream, starts: &Mutex<Vec<usize>>) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let Some(request) = lines.first() else { return Ok(()) };
    let words: Vec<&str> = request.split([' ', '/']).collect();
    let (is_get, owner, file) = (words[0] == "GET", words[2], words[6]);
    let asked =
        header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let is_first_try = is_get && file == SHARD && {
        let mut starts = starts.lock().unwrap();
        starts.push(asked);
        starts.len() == 1
    };

    let mut head = |status: u16, headers: &str| {
        write!(stream, "HTTP/1.1 {status} -\r\n{headers}connection: close\r\n\r\n")
    };
    let body = match (owner, tiny_model_file(file)) {
        ("unreachable", _) => return Ok(()),
        ("silent", _) => return wait_for_the_client(stream),
        ("broken", _) => return head(500, ""),
        ("busy", _) if is_first_try => return head(503, ""),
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
        (true, 0) => head(200, &headers)?,
        _ => head(
            206,
            &format!("{headers}content-range: bytes {start}-{}/{length}\r\n", length - 1),
        )?,
    }
    match owner {
        "cut" | "cut-without-ranges" if is_first_try => stream.write_all(&body[..EARLY_BYTES]),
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
