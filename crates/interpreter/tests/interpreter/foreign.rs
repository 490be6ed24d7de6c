//! The launch layer of the Python package, in memory and on a stream that it does not own.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each address is of an allocation that is never freed"
)]

use cubecl_hip_sys as hip;
use std::ptr::null_mut;
use turboquant_core::{Format, HeadShape, Layout, Precision, SplitMix64};
use turboquant_foreign::{
    Action, Buffer, COUNT_PLANES, Call, Error, Layer, Place, Role, Settings, Tensor,
};
use turboquant_runtime::Softmax;
use turboquant_testkit::{Outcome, Suite};
use turboquant_verify::compare_vectors;

pub const NAME: &str = "gfx942::foreign::a_prompt_and_a_replayed_step_match_the_cpu";

const DIM: usize = 64;
const PROMPT: usize = 70;
const PADDING: [usize; 2] = [0, 9];

pub fn register(suite: &mut Suite) {
    suite.test(NAME, || -> Outcome {
        let folder = tempfile::tempdir()?;
        let settings = Settings {
            layout: Layout::new(Format::default(), HeadShape::new(1, DIM))?,
            softmax: Softmax::new(0.125),
            profile: None,
            kernel_folder: Some(folder.path().into()),
        };
        let [expected, given] = [Place::Cpu, Place::Hip(0)].map(|place| outputs(&settings, place));
        compare_vectors(&given?, &expected?, 2e-2)?;
        assert!(folder.path().read_dir()?.count() > 0);
        Ok(())
    });
}

/// Those of a padded prompt, and then of three steps. On a card the steps are replays of one that was never run.
fn outputs(settings: &Settings, place: Place) -> Result<Vec<f32>, Error> {
    let (layer, layout, is_card) =
        (Layer::new(settings.clone(), place)?, settings.layout, place != Place::Cpu);
    let (mut random, mut stream) = (SplitMix64::new(1), null_mut());
    succeeds(unsafe { hip::hipStreamCreateWithFlags(&mut stream, 0) });
    let write = |address: usize, words: &[f32]| {
        let bytes = size_of_val(words);
        match is_card {
            true => succeeds(unsafe {
                hip::hipMemcpyHtoDAsync(address as _, words.as_ptr() as _, bytes, null_mut())
            }),
            false => unsafe { (address as *mut f32).copy_from(words.as_ptr(), words.len()) },
        }
    };
    let read = |Tensor { address, dims, .. }| {
        let mut words = vec![0f32; dims.iter().product()];
        let (to, bytes) = (words.as_mut_ptr(), size_of_val(&*words));
        match is_card {
            true => succeeds(unsafe {
                hip::hipMemcpyDtoHAsync(to as _, address as _, bytes, null_mut())
            }),
            false => unsafe { to.copy_from(address as _, words.len()) },
        }
        words
    };
    let zeros = |words: usize| {
        let mut address = vec![0u128; words.div_ceil(4)].leak().as_mut_ptr().cast();
        if is_card {
            succeeds(unsafe { hip::hipMalloc(&mut address, 4 * words) });
        }
        write(address as usize, &vec![0.0; words]);
        Buffer { address: address as usize, bytes: 4 * words }
    };
    let sizes = [
        layout.page_words() * layout.pages_for(PROMPT + 3),
        layout.exact_elements_per_head(),
        COUNT_PLANES,
    ];
    let memory = sizes.map(|words| zeros(2 * words));
    let call_of = |tokens, starts: [usize; 2]| {
        let tensor = |heads| {
            let (dims, strides) =
                ([2, heads, tokens, DIM], [heads * tokens * DIM, DIM, heads * DIM, 1]);
            Some(Tensor {
                address: zeros(dims.iter().product()).address,
                dims,
                strides,
                precision: Precision::F32,
            })
        };
        Call {
            action: Action::Forward,
            memory,
            precision: Precision::F32,
            tensors: [tensor(2), tensor(1), tensor(1), None, tensor(2), None],
            starts: starts.into(),
            contexts: vec![PROMPT; 2],
            spans: Vec::new(),
        }
    };
    let mut fill = |call: &Call| {
        for Tensor { address, dims, .. } in call.tensors.into_iter().take(3).flatten() {
            write(
                address,
                &(0..dims.iter().product()).map(|_| random.normal() as f32).collect::<Vec<_>>(),
            );
        }
    };
    let run = |call: &Call| unsafe {
        layer.run(call, stream as usize, |bytes| Ok::<_, Error>(zeros(bytes.div_ceil(4)).address))
    };
    let output = |call: &Call| read(call.tensors[Role::Output as usize].unwrap());

    let (prompt, step, mut graph) = (call_of(PROMPT, PADDING), call_of(1, [0; 2]), null_mut());
    fill(&prompt);
    run(&prompt)?;
    let mut outputs = output(&prompt);
    assert!(
        outputs
            .drain(2 * PROMPT * DIM..2 * (PROMPT + PADDING[1]) * DIM)
            .all(|padding| padding == 0.0)
    );
    if is_card {
        let mut captured = null_mut();
        succeeds(unsafe { hip::hipStreamBeginCapture(stream, 0) });
        run(&step)?;
        succeeds(unsafe { hip::hipStreamEndCapture(stream, &mut captured) });
        succeeds(unsafe {
            hip::hipGraphInstantiate(&mut graph, captured, null_mut(), null_mut(), 0)
        });
    }
    for _ in 0..3 {
        fill(&step);
        if is_card {
            succeeds(unsafe { hip::hipGraphLaunch(graph, stream) })
        } else {
            run(&step)?
        }
        outputs.extend(output(&step));
    }
    Ok(outputs)
}

fn succeeds(status: hip::hipError_t) {
    assert_eq!(status, hip::HIP_SUCCESS);
}
