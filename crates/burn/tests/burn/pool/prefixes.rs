//! The prefix cache.

use super::support::*;
use crate::Devices;
use crate::support::*;
use burn::tensor::Device;
use turboquant_testkit::{Outcome, register};

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere:
        a_hit_at_the_end_of_a_turn_equals_a_cold_run,
        requests_that_part_in_mid_turn_are_kept_there,
    );
    register!(devices.on_cpu:
        a_hit_is_what_the_prompt_shares_in_its_own_namespace,
        a_hit_brings_nothing_of_the_earlier_requests_own_tokens,
        a_shared_prefix_comes_back_after_an_eviction,
        a_sequence_that_is_not_exact_is_not_remembered,
        the_least_recently_used_prefix_goes_first,
        earlier_turns_give_up_their_places_first,
        a_sliding_window_hits_as_near_the_end_as_any_layer,
    );
}

fn hit(served: &mut Served, namespace: &str, prompt: &[u32]) -> usize {
    let resumed = served.pool.resume(namespace, prompt).unwrap();
    served.pool.close(resumed.sequence).unwrap();
    resumed.tokens
}

fn retire(served: &mut Served, namespace: &str, tokens: &[u32]) {
    let resumed = served.pool.resume(namespace, tokens).unwrap();
    served.step(&[(resumed.sequence, &tokens[resumed.tokens..])]).unwrap();
    served.pool.retire(resumed.sequence, namespace, tokens).unwrap();
}

fn a_hit_at_the_end_of_a_turn_equals_a_cold_run(device: &Device) -> Outcome {
    let mut served = Served::usual(8, device);
    let sequence = served.open(&ids(0, 200));
    served.pool.remember(sequence, "", &ids(0, 200))?;
    served.step(&[(sequence, &ids(200, 100))])?;
    served.pool.retire(sequence, "", &ids(0, 300))?;
    for turn in [200, 300] {
        let prompt = [ids(0, turn), ids(1000, 50)].concat();
        let resumed = served.pool.resume("", &prompt)?;
        assert_eq!((resumed.tokens, resumed.is_exact), (turn, true));
        served.assert_goes_on(&[(resumed.sequence, &prompt)]);
    }
    Ok(())
}

/// Serves a request, which must give what it gives alone. Returns how many of its tokens were hits.
fn serve(served: &mut Served, prompt: &[u32]) -> usize {
    let resumed = served.pool.resume("", prompt).unwrap();
    served.assert_goes_on(&[(resumed.sequence, prompt)]);
    served.pool.retire(resumed.sequence, "", prompt).unwrap();
    resumed.tokens
}

fn requests_that_part_in_mid_turn_are_kept_there(device: &Device) -> Outcome {
    let layers = vec![config().with_sliding_window(100), config()];
    let mut served = Served::new(layers, 2048, 8, device);
    let request = |first| [ids(0, 260), ids(first, 60)].concat();
    assert_eq!(serve(&mut served, &request(1000)), 0);

    // Two pass the point in one step, and a third stops on it.
    let prompts = [2000, 3000, 4000].map(request);
    let [a, b, c] = prompts.each_ref().map(|prompt| served.pool.resume("", prompt).unwrap());
    assert_eq!([a.tokens, b.tokens, c.tokens], [0; 3]);
    let parts = [
        (a.sequence, &prompts[0][..]),
        (b.sequence, &prompts[1]),
        (c.sequence, &prompts[2][..260]),
    ];
    served.assert_goes_on(&parts);
    assert_eq!(served.pool.usage().prefixes, 2);
    parts.iter().try_for_each(|part| served.pool.close(part.0))?;
    assert_eq!([5000, 6000].map(|first| serve(&mut served, &request(first))), [260; 2]);
    Ok(())
}

fn a_hit_brings_nothing_of_the_earlier_requests_own_tokens(device: &Device) -> Outcome {
    for shared in (1..40).chain(120..150) {
        let mut served = Served::new(vec![config()], 1024, 5, device);
        for _ in 0..2 {
            retire(&mut served, "", &[ids(0, shared), vec![POISON; 60]].concat());
            serve(&mut served, &[ids(0, shared), ids(1000, 40)].concat());
        }
        let hits = serve(&mut served, &[ids(0, shared), ids(2000, 40)].concat());
        // The sinks are always exact, and so few more tokens are not worth keeping.
        assert_eq!(hits, if (5..=16).contains(&shared) { 0 } else { shared });
    }
    Ok(())
}

fn a_shared_prefix_comes_back_after_an_eviction(device: &Device) -> Outcome {
    let mut served = Served::new(vec![config()], 4096, 3, device);
    let request = |first| [ids(0, 200), ids(first, 60)].concat();
    let hits = [1000, 2000, 3000, 4000, 5000].map(|first| serve(&mut served, &request(first)));
    assert_eq!(hits, [0, 0, 200, 200, 200]);
    // One conversation goes on, and others push out all the rest.
    for first in [10_000, 20_000, 30_000] {
        assert_eq!(hit(&mut served, "", &[request(5000), ids(0, 1)].concat()), 260);
        retire(&mut served, "", &ids(first, 50));
    }
    assert_eq!([6000, 7000].map(|first| serve(&mut served, &request(first))), [0, 200]);
    Ok(())
}

fn a_sequence_that_is_not_exact_is_not_remembered(device: &Device) -> Outcome {
    let mut served = Served::usual(4, device);
    let sequence = served.open(&ids(0, 200));
    served.pool.roll_back(sequence, 100)?;
    served.pool.remember(sequence, "", &ids(0, 100))?;
    served.pool.retire(sequence, "", &ids(0, 100))?;
    assert_eq!((hit(&mut served, "", &ids(0, 101)), served.pool.usage().sequences), (0, 0));
    Ok(())
}

fn a_hit_is_what_the_prompt_shares_in_its_own_namespace(device: &Device) -> Outcome {
    let mut served = Served::usual(8, device);
    retire(&mut served, "a", &ids(0, 300));
    let changed_at = |position: usize| {
        let mut prompt = ids(0, 400);
        prompt[position] = 999;
        prompt
    };
    assert_eq!(hit(&mut served, "a", &ids(0, 300)), 299);
    assert_eq!(hit(&mut served, "a", &changed_at(284)), 284);
    assert_eq!(hit(&mut served, "a", &changed_at(283)), 0);
    assert_eq!(hit(&mut served, "a", &changed_at(0)), 0);
    assert_eq!(hit(&mut served, "a", &[]), 0);
    assert_eq!(hit(&mut served, "b", &ids(0, 400)), 0);
    served.pool.forget("b");
    assert_eq!(served.pool.usage().prefixes, 1);
    served.pool.forget("a");
    assert_eq!((hit(&mut served, "a", &ids(0, 400)), served.pool.usage().cached_bytes), (0, 0));
    Ok(())
}

fn the_least_recently_used_prefix_goes_first(device: &Device) -> Outcome {
    let mut served = Served::usual(3, device);
    [0, 1000, 2000].into_iter().for_each(|first| retire(&mut served, "", &ids(first, 100)));
    hit(&mut served, "", &ids(0, 101));
    retire(&mut served, "", &ids(3000, 100));
    assert_eq!(
        [0, 1000, 2000, 3000].map(|first| hit(&mut served, "", &ids(first, 101))),
        [100, 0, 100, 100]
    );
    Ok(())
}

fn earlier_turns_give_up_their_places_first(device: &Device) -> Outcome {
    let mut served = Served::new(vec![config()], 4096, 3, device);
    retire(&mut served, "", &ids(1000, 100));
    (1..6).for_each(|turn| retire(&mut served, "", &ids(0, 50 * turn)));
    assert_eq!(
        [hit(&mut served, "", &ids(1000, 101)), hit(&mut served, "", &ids(0, 300))],
        [100, 250]
    );
    Ok(())
}

fn a_sliding_window_hits_as_near_the_end_as_any_layer(device: &Device) -> Outcome {
    let mut served =
        Served::new(vec![config().with_sliding_window(100), config()], 2048, 3, device);
    retire(&mut served, "", &ids(0, 600));
    assert_eq!([601, 585, 584].map(|length| hit(&mut served, "", &ids(0, length))), [600, 584, 0]);
    Ok(())
}
