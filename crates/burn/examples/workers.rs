//! A model whose layers, with their caches, are on other processes.
//!
//! ```sh
//! cargo run --release --features remote --example workers -- serve 3001 &
//! cargo run --release --features remote --example workers -- serve 3002 &
//! cargo run --release --features remote --example workers -- ws://127.0.0.1:3001 ws://127.0.0.1:3002
//! ```

use burn::remote::RemoteHost;
use burn::server::WebSocketTransport;
use burn::tensor::{Device, Distribution, Tensor};
use burn_turboquant::{QuantizedKvConfig, remote};
use std::error::Error;
use std::net::{Ipv4Addr, TcpListener};

const HEADS: usize = 4;
const HEAD_DIM: usize = 64;
const LAYERS_OF_A_WORKER: usize = 2;

fn main() -> Result<(), Box<dyn Error>> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [verb, port] if verb == "serve" => serve(port.parse()?),
        [] => Err("expected `serve PORT`, or the URL of each worker".into()),
        urls => run(urls),
    }
}

/// Anyone who can connect can use the device, so it listens on loopback alone.
fn serve(port: u16) -> Result<(), Box<dyn Error>> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    Ok(remote::server([Device::flex()]).serve(WebSocketTransport::from_listener(listener))?)
}

fn run(urls: &[String]) -> Result<(), Box<dyn Error>> {
    let mut stages = Vec::new();
    for url in urls {
        let device = Device::remote_options(&RemoteHost::websocket(url)).init()?;
        let caches =
            (0..LAYERS_OF_A_WORKER).map(|_| QuantizedKvConfig::new(HEADS, HEAD_DIM).init(&device));
        stages.push((caches.collect::<Result<Vec<_>, _>>()?, device));
    }
    for tokens in [1000, 1, 1] {
        let dims = [1, HEADS, tokens, HEAD_DIM];
        let mut hidden =
            Tensor::<4>::random(dims, Distribution::Default, &Device::flex()).try_into_data()?;
        for (caches, device) in &mut stages {
            let mut x = Tensor::<4>::from_data(hidden, &*device);
            for cache in caches {
                x = cache.forward(x.clone(), x.clone(), x.clone())? + x;
            }
            // This is where a worker that has died shows, as an error.
            hidden = x.try_into_data()?;
        }
    }
    for (url, (caches, _)) in urls.iter().zip(&stages) {
        let bytes: usize = caches.iter().map(|cache| cache.memory().used_bytes).sum();
        println!("{url} has {} tokens in {bytes} bytes", caches[0].len());
    }
    Ok(())
}
