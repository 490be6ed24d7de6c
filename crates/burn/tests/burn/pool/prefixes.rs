//! The prefix cache.

use super::support::*;
use crate::Devices;
use crate::support::*;
use burn::tensor::Device;
use turboquant_testkit::{Outcome, register};

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere: a_hit_at_the_end_of_a_turn_equals_a_cold_run);
    register!(devices.on_cpu:
        a_hit_is_what_the_prompt_shares_in_its_own_namespace,
        the_least_recently_used_prefix_goes_first,
        earlier_turns_give_up_their_places_first,
        a_sliding_window_allows_only_the_hits_that_it_has_pages_for,
    );
}

fn hit(served: &mut Served, namespace: &str, prompt: &[u32]) -> (usize, bool) {
    let resumed = served.pool.resume(namespace, prompt).unwrap();
    served.pool.close(resumed.sequence).unwrap();
    (resumed.tokens, resumed.is_exact)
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

fn a_hit_is_what_the_prompt_shares_in_its_own_namespace(device: &Device) -> Outcome {
    let mut served = Served::usual(8, device);
    retire(&mut served, "a", &ids(0, 300));
    let changed_at = |position: usize| {
        let mut prompt = ids(0, 400);
        prompt[position] = 999;
        prompt
    };
    assert_eq!(hit(&mut served, "a", &ids(0, 300)), (299, true));
    assert_eq!(hit(&mut served, "a", &changed_at(284)), (284, true));
    assert_eq!(hit(&mut served, "a", &changed_at(283)), (283, false));
    assert_eq!(hit(&mut served, "a", &changed_at(0)), (0, true));
    assert_eq!(hit(&mut served, "a", &[]), (0, true));
    assert_eq!(hit(&mut served, "b", &ids(0, 400)), (0, true));
    served.pool.forget("b");
    assert_eq!(served.pool.usage().prefixes, 1);
    served.pool.forget("a");
    assert_eq!(
        (hit(&mut served, "a", &ids(0, 400)), served.pool.usage().cached_bytes),
        ((0, true), 0)
    );
    Ok(())
}

fn the_least_recently_used_prefix_goes_first(device: &Device) -> Outcome {
    let mut served = Served::usual(3, device);
    [0, 1000, 2000].into_iter().for_each(|first| retire(&mut served, "", &ids(first, 100)));
    hit(&mut served, "", &ids(0, 101));
    retire(&mut served, "", &ids(3000, 100));
    assert_eq!(
        [0, 1000, 2000, 3000].map(|first| hit(&mut served, "", &ids(first, 101)).0),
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
        [(100, true), (250, true)]
    );
    Ok(())
}

fn a_sliding_window_allows_only_the_hits_that_it_has_pages_for(device: &Device) -> Outcome {
    let mut served =
        Served::new(vec![config().with_sliding_window(100), config()], 2048, 3, device);
    retire(&mut served, "", &ids(0, 600));
    assert_eq!(
        [601, 485, 484].map(|length| hit(&mut served, "", &ids(0, length)).0),
        [600, 484, 0]
    );
    Ok(())
}
