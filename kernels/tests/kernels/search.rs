//! The index on a device, against the host's.

use turboquant_core::PairWidth;
use turboquant_core::index::VectorIndex;
use turboquant_kernels::{DeviceIndex, Gpu};
use turboquant_testkit::{Outcome, Suite, register};
use turboquant_verify::{HostTensor, compare_vectors};

pub fn register(suite: &mut Suite) {
    register!(suite.on_each_gpu: a_search_gives_the_hits_of_the_host);
}

fn a_search_gives_the_hits_of_the_host(gpu: &Gpu) -> Outcome {
    for (dim, width, top) in
        [(200, PairWidth::Two, 10), (77, PairWidth::ThreeAndHalf, 300), (768, PairWidth::Four, 1)]
    {
        let mut index = VectorIndex::new(dim, width)?;
        // Each vector is there twice, so there are ties.
        index.add(&HostTensor::normal([1, 1, 333, dim], 1).data().repeat(2))?;
        let queries = HostTensor::normal([1, 1, 11, dim], 2);
        let given = DeviceIndex::new(&gpu.device.client(), &index)?.search(queries.data(), top)?;
        let expected = index.search(queries.data(), top)?;
        assert_eq!(given.len(), 11);
        for (given, expected) in given.iter().zip(&expected) {
            let [scores, expected_scores] =
                [given, expected].map(|hits| hits.iter().map(|hit| hit.score).collect::<Vec<_>>());
            compare_vectors(&scores, &expected_scores, 1e-5)?;
            assert!(
                given
                    .iter()
                    .zip(expected)
                    .take(10)
                    .all(|(given, expected)| given.id == expected.id)
            );
        }
    }
    Ok(())
}
