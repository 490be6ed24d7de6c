//! Running a client's operations on a device of this process.

use super::message::{
    ANSWER_WORDS, Message, OPERATION, SentCall, SentLayer, SentLayout, SentLimits, padded, side,
};
use crate::engine;
use crate::layer::Layer;
use crate::ops::{Buffers, Call, KvOps};
use burn::backend::ir::{BackendIr, CustomOpIr, HandleContainer};
use burn::backend::{DispatchDevice, Flex};
use burn::server::RemoteServer;
use burn::tensor::{Device, StreamId, TensorData};
use serde::Serialize;
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use turboquant_runtime::{Engine, Limits, Request, Step};

type Failure = Box<dyn std::error::Error>;

/// burn's server of `devices`, with the cache's operations added. They must all be GPUs, or all the CPU.
///
/// It serves whoever can reach it, unless it is given an authorizer.
pub fn server(devices: impl IntoIterator<Item = Device>) -> RemoteServer {
    let devices: Vec<Device> = devices.into_iter().map(Device::without_autodiff).collect();
    match devices.first().map(Device::as_dispatch) {
        #[cfg(feature = "cube")]
        Some(DispatchDevice::Cube(_)) => serving::<burn::backend::Cube>(devices),
        _ => serving::<Flex>(devices),
    }
}

fn serving<B: BackendIr + KvOps>(devices: Vec<Device>) -> RemoteServer
where
    DispatchDevice: From<B::Device>,
{
    RemoteServer::new(devices).with_custom_op::<B, _>(OPERATION, |handles, operation, device| {
        // burn ends the session of an operation that panics, and its client gets an error.
        SESSION
            .with_borrow_mut(|session| session.run::<B>(handles, operation, device))
            .unwrap_or_else(|error| panic!("a cache's operation failed: {error}"));
    })
}

thread_local! {
    /// burn gives each session a thread, and one device.
    static SESSION: RefCell<Session> = RefCell::default();
}

/// What is costly to make again.
#[derive(Default)]
struct Session {
    engines: HashMap<SentLayout, Arc<Engine>>,
    layers: HashMap<SentLayer, Arc<Layer>>,
    /// The latest, which the other layers of a model will ask for too.
    steps: HashMap<SentLayout, ((StreamId, Request), Step)>,
}

impl Session {
    fn run<B: BackendIr + KvOps>(
        &mut self,
        handles: &mut HandleContainer<B::Handle>,
        operation: &CustomOpIr,
        own_device: &B::Device,
    ) -> Result<(), Failure>
    where
        DispatchDevice: From<B::Device>,
    {
        let device = &Device::new(DispatchDevice::from(own_device.clone()));
        let inputs: Vec<_> =
            operation.inputs.iter().map(|input| handles.get_tensor_handle(input)).collect();
        let inputs = RefCell::new(inputs.into_iter());
        let next =
            || inputs.borrow_mut().next().expect("the client sends each of an operation's tensors");
        let (float, int) = (|| B::float_tensor(next()), || B::int_tensor(next()));
        let buffers = || Buffers::<B> { pages: int(), exact: float() };
        let (floats, ints) = (B::float_tensor_handle, B::int_tensor_handle);
        let with = |Buffers::<B> { pages, exact }, outputs: Vec<_>| {
            [ints(pages), floats(exact)].into_iter().chain(outputs).collect()
        };
        let answer = |words| vec![ints(B::int_from_data(words, own_device))];

        let outputs: Vec<B::Handle> = match Message::from_scalars(&operation.scalars)? {
            Message::AskLimits(layout) => {
                answer(words_of(self.engine(&layout, device).map(|own| limits(&own)))?)
            }
            Message::AskMemory(layout, sizes) => {
                let has_memory =
                    |engine: Arc<Engine>| engine::check_memory(&engine, device, &sizes).is_ok();
                answer(words_of(self.engine(&layout, device).map(has_memory))?)
            }
            Message::Append { call, has_queries } => with(
                B::kv_append(
                    buffers(),
                    float(),
                    float(),
                    float(),
                    self.call(call, device)?,
                    has_queries,
                ),
                vec![],
            ),
            Message::KeepQueries(call) => {
                with(B::kv_keep_queries(buffers(), float(), self.call(call, device)?), vec![])
            }
            Message::Attend(call) => {
                let (buffers, output) = B::kv_attend(
                    buffers(),
                    float(),
                    float(),
                    float(),
                    float(),
                    self.call(call, device)?,
                );
                with(buffers, vec![floats(output)])
            }
            Message::Partial(call) => {
                let (buffers, output, sums) = B::kv_partial(
                    buffers(),
                    float(),
                    float(),
                    float(),
                    float(),
                    float(),
                    self.call(call, device)?,
                );
                with(buffers, vec![floats(output), floats(sums)])
            }
            Message::Refill { call, behind } => {
                with(B::kv_refill(buffers(), self.call(call, device)?, behind), vec![])
            }
            Message::Gather(rows) => {
                let (buffers, words) =
                    B::kv_gather(buffers(), rows.rows(self.layer(&rows.layer, device)?));
                with(buffers, vec![ints(words)])
            }
            Message::Scatter(rows) => with(
                B::kv_scatter(buffers(), int(), rows.rows(self.layer(&rows.layer, device)?)),
                vec![],
            ),
            Message::Dequantize { call, is_keys, behind, dims } => {
                let (buffers, output) = B::kv_dequantize(
                    buffers(),
                    float(),
                    self.call(call, device)?,
                    side(is_keys),
                    behind,
                    dims,
                );
                with(buffers, vec![floats(output)])
            }
            Message::DuplicateFloats => vec![floats(B::duplicate_floats(float()))],
            Message::DuplicateInts => vec![ints(B::duplicate_ints(int()))],
        };
        for (output, handle) in operation.outputs.iter().zip(outputs) {
            handles.register_handle(output.id, handle);
        }
        Ok(())
    }

    fn engine(&mut self, layout: &SentLayout, device: &Device) -> Result<Arc<Engine>, Failure> {
        if !self.engines.contains_key(layout) {
            self.engines
                .insert(layout.clone(), engine::open(layout.layout()?, None, device)?.into());
        }
        Ok(self.engines[layout].clone())
    }

    fn layer(&mut self, layer: &SentLayer, device: &Device) -> Result<Arc<Layer>, Failure> {
        if !self.layers.contains_key(layer) {
            let engine = self.engine(&layer.layout, device)?;
            self.layers.insert(layer.clone(), Layer::new(&layer.softmax(), engine)?);
        }
        Ok(self.layers[layer].clone())
    }

    fn call(&mut self, call: SentCall, device: &Device) -> Result<Call, Failure> {
        let (layer, layout) = (self.layer(&call.layer, device)?, call.layer.layout.clone());
        let wanted = (StreamId::current(), call.request());
        if self.steps.get(&layout).is_none_or(|(latest, _)| *latest != wanted) {
            let step = layer.engine.plan(wanted.1.clone())?;
            self.steps.insert(layout.clone(), (wanted, step));
        }
        Ok(Call { layer, step: self.steps[&layout].1.clone() })
    }
}

fn limits(engine: &Engine) -> SentLimits {
    let (precisions, max_pool_pages) = (engine.precisions().into(), engine.max_pool_pages());
    Limits { precisions, max_pool_pages, has_log_sum_exp: engine.check_log_sum_exp().is_ok() }
        .into()
}

fn words_of(answer: Result<impl Serialize, Failure>) -> serde_json::Result<TensorData> {
    // A character is at most four bytes.
    let answer = answer
        .map_err(|error| error.to_string().chars().take(ANSWER_WORDS - 16).collect::<String>());
    Ok(TensorData::new(padded::<u32>(ANSWER_WORDS, serde_json::to_vec(&answer)?), [ANSWER_WORDS]))
}
