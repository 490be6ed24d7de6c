//! A worker process on loopback, behind a relay that counts its traffic.

use burn::remote::RemoteHost;
use burn::server::{RemoteServer, WebSocketTransport};
use burn::tensor::Device;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, thread};
use turboquant_kernels::Gpu;

const VARIABLE: &str = "TURBOQUANT_TEST_WORKER";
/// In place of a device: burn's own server, with none of our operations.
pub const PLAIN: &str = "plain";

pub fn device_named(name: &str) -> Device {
    if ["cpu", PLAIN].contains(&name) {
        Device::flex()
    } else {
        Device::new(Gpu::named(name).unwrap().device)
    }
}

pub fn serve_if_asked() {
    let Ok(name) = env::var(VARIABLE) else { return };
    let (listener, devices) =
        (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), [device_named(&name)]);
    println!("{}", listener.local_addr().unwrap().port());
    let server = if name == PLAIN {
        RemoteServer::new(devices)
    } else {
        burn_turboquant::remote::server(devices)
    };
    server.serve(WebSocketTransport::from_listener(listener)).unwrap();
    std::process::exit(0);
}

pub struct Worker {
    pub device: Device,
    process: Child,
    traffic: Arc<AtomicUsize>,
}

impl Worker {
    pub fn start(name: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        let mut process = command.env(VARIABLE, name).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let port: u16 = lines.next().unwrap().unwrap().parse().unwrap();
        // Its log must have a reader.
        thread::spawn(move || lines.count());

        let (relay, traffic) =
            (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), Arc::default());
        let (url, count) = (format!("ws://{}", relay.local_addr().unwrap()), Arc::clone(&traffic));
        thread::spawn(move || -> io::Result<()> {
            for client in relay.incoming() {
                let (client, server) = (client?, TcpStream::connect((Ipv4Addr::LOCALHOST, port))?);
                for (from, to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
                    let count = Arc::clone(&count);
                    thread::spawn(move || forward(from, to, &count));
                }
            }
            Ok(())
        });
        Self {
            device: Device::remote_options(&RemoteHost::websocket(&url)).init().unwrap(),
            process,
            traffic,
        }
    }

    /// In both directions.
    pub fn bytes_moved(&self) -> usize {
        self.traffic.load(Ordering::SeqCst)
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream, count: &AtomicUsize) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut buffer = [0; 1 << 16];
    while let Ok(bytes @ 1..) = from.read(&mut buffer) {
        count.fetch_add(bytes, Ordering::SeqCst);
        to.write_all(&buffer[..bytes])?;
    }
    to.shutdown(Shutdown::Both)
}
