use turboquant_core::PairWidth;
use turboquant_core::index::{Hit, IndexError, VectorIndex, Vectors, keep_best};
use turboquant_verify::HostTensor;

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
                    (hits[0].score / energy - 1.0).abs() < 0.02
                        && hits.is_sorted_by_key(|hit| -hit.score)
                );
            }
        }
    }
}

/// The share of each query's true ten best that a search of 2 bits finds.
fn recall(base: &[f32], queries: &[f32], dim: usize) -> f64 {
    let mut index = VectorIndex::new(dim, PairWidth::Two).unwrap();
    base.chunks(100 * dim).for_each(|some| index.add(some).unwrap());
    let found = |(query, hits): (&[f32], Vec<Hit>)| {
        let score = |vector: &[f32]| vector.iter().zip(query).map(|(a, b)| a * b).sum();
        let mut best: Vec<_> = base
            .chunks(dim)
            .enumerate()
            .map(|(id, vector)| Hit { id, score: score(vector) })
            .collect();
        keep_best(&mut best, 10);
        hits.iter().filter(|hit| best.iter().any(|own| own.id == hit.id)).count()
    };
    let all = queries.chunks(dim).zip(index.search(queries, 10).unwrap()).map(found);
    all.sum::<usize>() as f64 / (10 * queries.len() / dim) as f64
}

#[test]
fn a_shared_mean_or_one_long_vector_costs_no_recall() {
    let [base, queries] =
        [2000, 100].map(|count| HostTensor::normal([1, 1, count, 96], count as u64));
    let mut shifted =
        base.clone().map(|[.., channel], value| value + (channel % 5) as f32).data().to_vec();
    shifted[0] = 1e9;
    let [plain, shifted] = [base.data(), &shifted].map(|base| recall(base, queries.data(), 96));
    assert!(shifted > plain - 0.04, "{shifted} against {plain}");
}

#[test]
fn a_vector_scores_its_own_energy_however_sparse() {
    for (dim, every) in [(256, 1), (256, 100), (1032, 400)] {
        let base = HostTensor::normal([1, 1, 300, dim], 1).map(|[.., row, channel], value| {
            if (row + channel) % every == 0 { value } else { 0.0 }
        });
        let mut index = VectorIndex::new(dim, PairWidth::Two).unwrap();
        index.add(base.data()).unwrap();
        let (mut own, mut errors, mut energy) = (0.0, 0.0, 0.0);
        for (row, hits) in index.search(base.data(), 300).unwrap().iter().enumerate() {
            let exact = |id| -> f32 {
                base.vector(0, 0, row).iter().zip(base.vector(0, 0, id)).map(|(a, b)| a * b).sum()
            };
            own += hits.iter().find(|hit| hit.id == row).unwrap().score;
            energy += exact(row);
            errors += hits.iter().map(|hit| (hit.score - exact(hit.id)).powi(2)).sum::<f32>();
        }
        // Normal vectors have a squared error of 0.125 under this scale.
        let error = errors * dim as f32 / (energy * energy);
        assert!(
            (own / energy - 1.0).abs() < 0.01 && error < 0.135,
            "{dim}: {own}, {energy}, {error}"
        );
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
        ("numpy.txt", "# my vectors\r# 0 1 2\r1 2 3\r4 5.5 -6\r# the end\r".into()),
        ("plain.csv", "1, 2, 3\n4, 5.5, -6\n".into()),
        ("pandas.csv", "0,1,2\n1.0,2.0,3.0\n4.0,5.5,-6.0\n".into()),
        ("named.csv", "x,y,z\r\n1,2,3\r\n4,5.5,-6\r\n,,\r\n".into()),
        (
            "utf16.txt",
            "\u{feff}1\t2\t3\r\n4\t5,5\t-6".encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ),
    ];
    for (name, bytes) in &files {
        let vectors = read(name, bytes).unwrap();
        assert_eq!((vectors.dim, &vectors.values[..]), (3, &values[..]), "{name}");
    }
    assert_eq!(read("a", &files[3].1).unwrap().words.unwrap(), ["1990", ". . ."]);
}

#[test]
fn words_and_ids_are_told_from_values() {
    let files: [(&[u8], _); 10] = [
        (b"2 3\n103 1 2 3\n107 4 5.5 -6\n", ["103", "107"]),
        (b"# words\nthe 1 2 3\n#tag 4 5.5 -6\n", ["the", "#tag"]),
        (b"the 1 2 3\n, 4 5.5 -6\n", ["the", ","]),
        (b"a\xe8\xaa 1 2 3\n\" 4 5.5 -6\n", ["a\u{fffd}", "\""]),
        (b",0,1,2\n0,1,2,3\n1,4,5.5,-6\n", ["0", "1"]),
        (b"0,1,2.0,3\n1,4,5.5,-6\n", ["0", "1"]),
        (b",word,0,1,2\n0,\"a, b\",1,2,3\n1,nan,4,5.5,-6\n", ["a, b", "nan"]),
        (b"doc_id,x,y,z\n70,1,2,3\n9,4,5.5,-6\n", ["70", "9"]),
        (b"x,y,z,title,note\n1,2,3,one,seen\n4,5.5,-6,two,seen\n", ["one", "two"]),
        (b"Wort;x;y;z\r\nein;1;2;3\r\nzwei;4;5,5;-6\r\n", ["ein", "zwei"]),
    ];
    for (bytes, words) in files {
        let vectors = read("a", bytes).unwrap();
        assert_eq!(vectors.values, [1.0, 2.0, 3.0, 4.0, 5.5, -6.0], "{words:?}");
        assert_eq!(vectors.words.unwrap(), words);
    }
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    let files = [
        ("a.npy", npy("<f4", "False", "(2, 3)", &[0; 23]), "is it whole?"),
        ("a.npy", npy("<f4", "False", "(9999999999999999999, 3)", &[]), "is it whole?"),
        ("a.npy", npy("<i8", "False", "(1, 1)", &[0; 8]), "got '<i8'"),
        ("a.npy", npy("<f4", "False", "(1, 1, 1)", &[0; 4]), "got [1, 1, 1]"),
        ("a.fvecs", vec![1, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0], "vector 1"),
        ("a.txt", "a 1 2\nb 1\n".into(), "line 2 has 1 values"),
        ("a.txt", "a 1 2\nb 1 2 3\n".into(), "line 2 has 3 values"),
        ("a.txt", "a 1 2\nb 1 nan\n".into(), "vector 1 has NaN"),
        ("a.txt", "1 2\nnan 3\n".into(), "vector 1 has NaN"),
        ("a.txt", "3 2\na 1 2\nb 1 2\n".into(), "promises 3 vectors, and it has 2"),
        ("a.txt", "7 0.1 0.2\n3 0.1 0.2\n9 0.3 0.4\n".into(), "may be ids or values"),
        ("a.bin", b"1 2\na \0\0\x80?\0\0\0@".into(), "not .npy, .fvecs or text"),
        ("a.csv", "0,1,2\n3,4,5\n".into(), "may be a header or a vector"),
        ("a.csv", "x,y,z\r\n1,2,3\r\n\r\n4,,6\r\n".into(), "line 4: `` is not a number"),
        ("a.csv", "x,y,z\n1,N/A,3\n4,5,6\n".into(), "line 2: `N/A` is not a number"),
        ("a.csv", "Title\nx,y\n1,2\n3,4\n".into(), "line 1 starts no table"),
        ("a.csv", "1,2,3\n4,5,6\n7,8\n".into(), "line 3 has 2 values"),
        ("a.txt", Vec::new(), "no vectors"),
    ];
    for (name, bytes, cause) in files {
        let error = read(name, &bytes).unwrap_err();
        assert!(error.contains(cause) && error.contains(name), "{error}");
    }
}
