//! A call on the processor.

use crate::{Action, Buffer, Call, Error, Role};
use half::{bf16, f16};
use std::{ptr, slice};
use turboquant_core::{Element, Precision};
use turboquant_runtime::Softmax;
use turboquant_runtime::cpu::{CpuEngine, Memory, Tensors, View};

/// # Safety
/// As for `Layer::run`.
pub(crate) unsafe fn run(engine: &CpuEngine, softmax: &Softmax, call: &Call) -> Result<(), Error> {
    let run = match call.precision {
        Precision::F32 => run_as::<f32>,
        Precision::F16 => run_as::<f16>,
        Precision::Bf16 => run_as::<bf16>,
    };
    // SAFETY: the caller's, and that is the call's type.
    unsafe { run(engine, softmax, call) }
}

unsafe fn run_as<E: Element>(
    engine: &CpuEngine,
    softmax: &Softmax,
    call: &Call,
) -> Result<(), Error> {
    let (layout, [pages, exact, counts]) = (engine.layout(), call.memory);
    let mut request = call.request(layout)?;
    // SAFETY: the caller lends these alone, and `request` has found them aligned.
    let (pages, exact, counts) =
        unsafe { (written(pages), written::<E>(exact), written::<u32>(counts)) };
    let appends = matches!(call.action, Action::Append | Action::Forward);
    for (sequence, lengths) in request.sequences.iter_mut().zip(counts.chunks(layout.kv_heads())) {
        sequence.length = lengths[0] as usize;
        let (added, room) = (sequence.tokens.len(), sequence.pages.len() * layout.page_tokens());
        if appends && layout.held_tokens(sequence.length + added, added) > room {
            return Err(Error::Full);
        } else if matches!(call.action, Action::Dequantize(_) | Action::Reread)
            && added > sequence.length
        {
            return Err(Error::Memory);
        }
    }

    // SAFETY: the caller's, and `request` has checked their types.
    let input = |role| unsafe { lent(call, role, |buffer| read::<E>(buffer)) };
    // SAFETY: the same.
    let (output, log_sum_exp, sinks) = unsafe {
        (
            lent(call, Role::Output, |buffer| written(buffer))?,
            lent(call, Role::LogSumExp, |buffer| written(buffer))?,
            lent(call, Role::SinkLogits, |buffer| read::<f32>(buffer))?,
        )
    };
    let (queries, chunk) = (input(Role::Queries)?, input(Role::Keys)?.zip(input(Role::Values)?));
    match (call.action, queries, output) {
        (Action::Dequantize(side), _, Some(output)) => {
            engine.dequantize(&request, Memory { pages, exact }, side, 0, output);
        }
        (action, queries, output) => {
            if let (Action::Attend { keeps_queries: true }, Some(queries)) = (action, queries) {
                engine.keep_queries(&request, Memory { pages, exact }, queries);
            }
            let tensors = Tensors { queries, chunk: chunk.map(Into::into), output, log_sum_exp };
            let softmax =
                Softmax { sink_logits: sinks.map(|view| view.data.into()), ..softmax.clone() };
            engine.run(&request, Memory { pages, exact }, tensors, &softmax);
        }
    }
    for (sequence, lengths) in request.sequences.iter().zip(counts.chunks_mut(layout.kv_heads())) {
        lengths.fill((sequence.length + if appends { sequence.tokens.len() } else { 0 }) as u32);
    }
    Ok(())
}

/// One of the call's tensors, if its elements lie in an order that the engine reads.
fn lent<T>(
    call: &Call,
    role: Role,
    data: impl FnOnce(Buffer) -> T,
) -> Result<Option<View<T>>, Error> {
    let Some(tensor) = call.tensor(role) else { return Ok(None) };
    let dims @ [_, heads, tokens, dim] = tensor.dims;
    let has_strides = |head, token| {
        let expected = [heads * tokens * dim, head * dim, token * dim, 1];
        (0..4).all(|axis| dims[axis] == 1 || tensor.strides[axis] == expected[axis])
    };
    let is_token_major = !has_strides(tokens, 1);
    if is_token_major && !has_strides(1, heads)
        || !tensor.address.is_multiple_of(tensor.precision.bytes())
    {
        return Err(Error::Strides { role });
    }
    Ok(Some(View { data: data(tensor.span()), dims, is_token_major }))
}

unsafe fn read<'a, T>(Buffer { address, bytes }: Buffer) -> &'a [T] {
    // SAFETY: the caller's.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), bytes / size_of::<T>()) }
}

unsafe fn written<'a, T>(Buffer { address, bytes }: Buffer) -> &'a mut [T] {
    // SAFETY: the caller's.
    unsafe {
        slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), bytes / size_of::<T>())
    }
}
