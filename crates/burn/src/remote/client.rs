//! The extension on burn's remote backend: each operation is sent to the worker, and not waited for.

use super::message::{ANSWER_WORDS, Message, OPERATION, SentLimits};
use crate::Error;
use crate::inputs::describe;
use crate::ops::{Buffers, Call, Counted, KvOps, Rows, tiers_in_turn};
use burn::backend::ir::{CustomOpIr, TensorIr};
use burn::backend::ops::IntTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{BackendTypes, DispatchDevice, Remote, TensorMetadata};
use burn::remote::CustomOpClient;
use burn::tensor::{DType, Device, Shape, read_sync};
use serde::de::DeserializeOwned;
use turboquant_core::{Layout, Side};
use turboquant_runtime::Limits;

/// The same type for floats and ints.
type RemoteTensor = FloatTensor<Remote>;
type RemoteDevice = <Remote as BackendTypes>::Device;
type Kind = (Shape, DType);

pub(crate) fn limits(layout: Layout, device: &Device) -> Result<Limits, Error> {
    ask::<SentLimits>(&Message::AskLimits(layout.into()), device).map(Limits::from)
}

pub(crate) fn has_memory_for(
    layout: Layout,
    buffers: &[usize],
    device: &Device,
) -> Result<bool, Error> {
    ask(&Message::AskMemory(layout.into(), buffers.into()), device)
}

fn ask<T: DeserializeOwned>(question: &Message, device: &Device) -> Result<T, Error> {
    let DispatchDevice::Remote(remote) = device.as_dispatch() else {
        unreachable!("its engine is remote")
    };
    let answer =
        register(remote, question, Vec::new(), vec![([ANSWER_WORDS].into(), DType::U32)]).remove(0);
    let answer = read_sync(Remote::int_into_data(answer)).map_err(|error| {
        Error::device_failed(format!(
            "the worker has gone, or is no `remote::server` of this release ({error})"
        ))
    })?;
    let answer: Result<T, String> =
        serde_json::from_slice(answer.as_bytes()).map_err(Error::device_failed)?;
    answer.map_err(|reason| Error::UnsupportedDevice { device: describe(device), reason })
}

fn register(
    device: &RemoteDevice,
    message: &Message,
    inputs: Vec<RemoteTensor>,
    outputs: Vec<Kind>,
) -> Vec<RemoteTensor> {
    let client = CustomOpClient::new(device);
    let inputs: Vec<_> = inputs.into_iter().map(RemoteTensor::into_ir).collect();
    let output = |(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype);
    let outputs: Vec<_> = outputs.into_iter().map(output).collect();
    client.register(CustomOpIr::with_scalars(OPERATION, &inputs, &outputs, message.to_scalars()))
}

fn kind(tensor: &RemoteTensor) -> Kind {
    (tensor.shape(), tensor.dtype())
}

/// An operation takes the buffers and then `inputs`, and gives the buffers and then `outputs`.
fn send<const N: usize>(
    message: Message,
    Buffers { pages, exact }: Buffers<Remote>,
    inputs: impl IntoIterator<Item = RemoteTensor>,
    outputs: [Kind; N],
) -> (Buffers<Remote>, [RemoteTensor; N]) {
    let (device, outputs) =
        (pages.device(), [kind(&pages), kind(&exact)].into_iter().chain(outputs).collect());
    let mut results =
        register(&device, &message, [pages, exact].into_iter().chain(inputs).collect(), outputs)
            .into_iter();
    let mut next = || results.next().expect("there is one for each output");
    (Buffers { pages: next(), exact: next() }, std::array::from_fn(|_| next()))
}

fn duplicate(message: Message, source: RemoteTensor) -> RemoteTensor {
    let (device, kind) = (source.device(), kind(&source));
    register(&device, &message, vec![source], vec![kind]).remove(0)
}

impl KvOps for Remote {
    fn kv_append(
        buffers: Buffers<Self>,
        queries: RemoteTensor,
        keys: RemoteTensor,
        values: RemoteTensor,
        call: Call,
        has_queries: bool,
    ) -> Buffers<Self> {
        send(
            Message::Append { call: call.into(), has_queries },
            buffers,
            [queries, keys, values],
            [],
        )
        .0
    }

    fn kv_keep_queries(buffers: Buffers<Self>, queries: RemoteTensor, call: Call) -> Buffers<Self> {
        send(Message::KeepQueries(call.into()), buffers, [queries], []).0
    }

    fn kv_attend(
        buffers: Buffers<Self>,
        output: RemoteTensor,
        queries: RemoteTensor,
        keys: RemoteTensor,
        values: RemoteTensor,
        call: Call,
    ) -> (Buffers<Self>, RemoteTensor) {
        let outputs = [kind(&output)];
        let (buffers, [output]) =
            send(Message::Attend(call.into()), buffers, [output, queries, keys, values], outputs);
        (buffers, output)
    }

    fn kv_partial(
        buffers: Buffers<Self>,
        output: RemoteTensor,
        sums: RemoteTensor,
        queries: RemoteTensor,
        keys: RemoteTensor,
        values: RemoteTensor,
        call: Call,
    ) -> (Buffers<Self>, RemoteTensor, RemoteTensor) {
        let (outputs, inputs) =
            ([kind(&output), kind(&sums)], [output, sums, queries, keys, values]);
        let (buffers, [output, sums]) =
            send(Message::Partial(call.into()), buffers, inputs, outputs);
        (buffers, output, sums)
    }

    fn kv_tiers(
        recent: Buffers<Self>,
        old: Buffers<Self>,
        output: RemoteTensor,
        sums: RemoteTensor,
        queries: RemoteTensor,
        keys: RemoteTensor,
        values: RemoteTensor,
        calls: [Call; 2],
    ) -> (Buffers<Self>, Buffers<Self>, RemoteTensor, RemoteTensor) {
        tiers_in_turn([recent, old], [output, sums, queries, keys, values], calls)
    }

    fn kv_refill(buffers: Buffers<Self>, call: Call, behind: usize) -> Buffers<Self> {
        send(Message::Refill { call: call.into(), behind }, buffers, [], []).0
    }

    fn kv_gather(buffers: Buffers<Self>, rows: Rows) -> (Buffers<Self>, RemoteTensor) {
        let outputs = [([rows.ids.len() * rows.words].into(), DType::U32)];
        let (buffers, [words]) = send(Message::Gather(rows.into()), buffers, [], outputs);
        (buffers, words)
    }

    fn kv_scatter(buffers: Buffers<Self>, words: RemoteTensor, rows: Rows) -> Buffers<Self> {
        send(Message::Scatter(rows.into()), buffers, [words], []).0
    }

    fn kv_dequantize(
        buffers: Buffers<Self>,
        output: RemoteTensor,
        call: Call,
        side: Side,
        behind: usize,
        dims: [usize; 4],
    ) -> (Buffers<Self>, RemoteTensor) {
        let message =
            Message::Dequantize { call: call.into(), is_keys: side == Side::Keys, behind, dims };
        let outputs = [kind(&output)];
        let (buffers, [output]) = send(message, buffers, [output], outputs);
        (buffers, output)
    }

    fn kv_length(_: Buffers<Self>, _: Counted, _: usize) -> (Buffers<Self>, RemoteTensor) {
        unreachable!("the client counts for a worker")
    }

    fn kv_set_lengths(buffers: Buffers<Self>, _: Counted, _: Vec<usize>) -> Buffers<Self> {
        buffers
    }

    // No graph holds the target, but a worker's GPU writes in place, so the result must not share the source's buffer.
    fn overwrite_floats(_: RemoteTensor, source: RemoteTensor) -> RemoteTensor {
        Self::duplicate_floats(source)
    }

    fn overwrite_ints(_: RemoteTensor, source: RemoteTensor) -> RemoteTensor {
        Self::duplicate_ints(source)
    }

    fn duplicate_floats(source: RemoteTensor) -> RemoteTensor {
        duplicate(Message::DuplicateFloats, source)
    }

    fn duplicate_ints(source: RemoteTensor) -> RemoteTensor {
        duplicate(Message::DuplicateInts, source)
    }
}
