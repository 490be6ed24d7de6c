use turboquant_core::PairWidth;
use turboquant_core::index::{IndexError, VectorIndex, Vectors};
use turboquant_core::verify::HostTensor;

#[test]
fn a_search_finds_each_querys_own_vector_at_any_width() {
    for (dim, count) in [(77, 9001), (200, 301), (1000, 301)] {
        let base = HostTensor::normal([1, 1, count, dim], 1);
        let queries = base.tokens(count - 70..count);
        for width in PairWidth::ALL {
            let mut index = VectorIndex::new(dim, width).unwrap();
            base.data().chunks(200 * dim).for_each(|some| index.add(some).unwrap());
            for (query, hits) in index.search(queries.data(), 5).unwrap().iter().enumerate() {
                let energy: f32 =
                    queries.vector(0, 0, query).iter().map(|value| value * value).sum();
                assert_eq!((hits.len(), hits[0].id), (5, count - 70 + query));
                assert!(
                    (hits[0].score / energy - 1.0).abs() < 0.12
                        && hits.is_sorted_by_key(|hit| -hit.score)
                );
            }
        }
    }
}

#[test]
fn the_top_few_are_the_start_of_the_whole_order() {
    let mut index = VectorIndex::new(40, PairWidth::Two).unwrap();
    assert_eq!(index.search(&[1.0; 40], 3), Ok(vec![vec![]]));
    index.add(&HostTensor::normal([1, 1, 500, 40], 1).data().repeat(2)).unwrap();
    let all = index.search(&[1.0; 40], usize::MAX).unwrap().remove(0);
    assert_eq!((all.len(), all[1].id), (1000, all[0].id + 500));
    assert_eq!(index.search(&[1.0; 40], 7).unwrap()[0], all[..7]);
}

#[test]
fn bad_vectors_change_nothing() {
    let mut index = VectorIndex::new(2, PairWidth::Four).unwrap();
    assert_eq!(index.add(&[1.0; 3]), Err(IndexError::Ragged { given: 3, dim: 2 }));
    assert_eq!(index.add(&[1.0, 1.0, f32::NAN, 1.0]), Err(IndexError::NotFinite { vector: 1 }));
    assert!(index.is_empty());
}

fn read(name: &str, bytes: &[u8]) -> Result<Vectors, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), bytes).unwrap();
    Vectors::read(folder.path().join(name)).map_err(|error| error.to_string())
}

pub fn npy(descr: &str, order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': {shape}, }}  \n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

#[test]
fn every_kind_of_file_gives_the_same_vectors() {
    let values = [1f32, 2.0, 3.0, 4.0, 5.5, -6.0];
    let bytes = values.map(f32::to_le_bytes).concat();
    let by_column = [1f64, 4.0, 2.0, 5.5, 3.0, -6.0].map(f64::to_be_bytes).concat();
    let files = [
        ("a.npy", npy("<f4", "False", "(2, 3)", &bytes)),
        ("b.npy", npy(">f8", "True", "(2, 3)", &by_column)),
        ("c.FVECS", [&[3, 0, 0, 0], &bytes[..12], &[3, 0, 0, 0], &bytes[12..]].concat()),
        ("glove.txt", "\u{feff}1990 1 2 3\r\n. . . 4 5.5 -6e0\r\n\r\n".into()),
        ("word2vec.vec", "2 3\nnan 1 2 3 \nb 4 5.5 -6 \n".into()),
        ("plain.tsv", "1\t2\t3\n4\t5.5\t-6".into()),
    ];
    for (name, bytes) in &files {
        let vectors = read(name, bytes).unwrap();
        assert_eq!((vectors.dim, &vectors.values[..]), (3, &values[..]), "{name}");
    }
    assert_eq!(read("a", &files[3].1).unwrap().words.unwrap(), ["1990", ". . ."]);
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    let files = [
        ("a.npy", npy("<f4", "False", "(2, 3)", &[0; 23]), "is it whole?"),
        ("a.npy", npy("<f4", "False", "(9999999999999999999, 3)", &[]), "is it whole?"),
        ("a.npy", npy("<i8", "False", "(1, 1)", &[0; 8]), "got `<i8`"),
        ("a.npy", npy("<f4", "False", "(1, 1, 1)", &[0; 4]), "got (1,1,1)"),
        ("a.fvecs", vec![1, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0], "vector 1"),
        ("a.txt", "a 1 2\nb 1\n".into(), "line 2 has 1 values"),
        ("a.txt", "a 1 2\nb 1 2 3\n".into(), "line 2 has 3 values"),
        ("a.txt", "a 1 2\nb 1 nan\n".into(), "vector 1 has NaN"),
        ("a.csv", "1,2,3\n4,5,6\n".into(), "not commas"),
        ("a.csv", "1, 2\n4, 5\n".into(), "not commas"),
        ("a.txt", Vec::new(), "no vectors"),
    ];
    for (name, bytes, cause) in files {
        let error = read(name, &bytes).unwrap_err();
        assert!(error.contains(cause) && error.contains(name), "{error}");
    }
}
