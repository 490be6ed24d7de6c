use turboquant_core::{Codec, Format, FormatError, ModelFormat, PairWidth, Preset, RotationKind};

#[test]
fn names_round_trip() {
    for keys in Codec::by_width() {
        for values in Codec::by_width() {
            let format = Format::new(keys, values).unwrap();
            assert_eq!(format.to_string().parse(), Ok(format));
        }
    }
    assert_eq!(Format::default().to_string(), "k4v4");
    assert_eq!(Format::default().to_builder().seed(1).build().unwrap().to_string(), "k4v4+seed=1");
}

#[test]
fn names_are_read_as_people_type_them() {
    let expected = Format::new(Codec::Pairs(PairWidth::ThreeAndHalf), Codec::Int8).unwrap();
    for name in ["k3.5v8", " K3.5V8\n", "k3,5v8"] {
        assert_eq!(name.parse(), Ok(expected));
    }
}

#[test]
fn a_wrong_name_suggests_the_nearest() {
    let error = "k4v5".parse::<Format>().unwrap_err().to_string();
    assert!(error.starts_with("unknown format `k4v5`; did you mean `k4v4`?"), "{error}");
}

#[test]
fn presets_are_what_their_names_say() {
    assert_eq!(Preset::all()[0].format(), ModelFormat::default());
    for preset in Preset::all() {
        assert_eq!(preset.name.parse(), Ok(preset.format()));
        assert_eq!(preset.format().to_string(), preset.name);
    }
    for preset in Preset::all()
        .iter()
        .filter(|preset| preset.name.starts_with('k') && !preset.name.starts_with("kivi"))
    {
        let format: Format = preset.name.parse().unwrap();
        assert_eq!(preset.name, format!("k{}v{}", format.keys().bits(), format.values().bits()));
    }
}

#[test]
fn bad_settings_are_refused() {
    let builder = Format::default().to_builder();
    assert_eq!(builder.page_tokens(100).build(), Err(FormatError::PageTokens { given: 100 }));
    assert_eq!(
        builder.sink_tokens(17).build(),
        Err(FormatError::SinkTokens { given: 17, max: 16 })
    );
    assert_eq!(
        builder.window_tokens(257).build(),
        Err(FormatError::WindowTokens { given: 257, max: 256 })
    );
    assert_eq!(
        builder.window_tokens(15).build(),
        Err(FormatError::WindowTooShortForOffsets { given: 15, min: 16 })
    );
    assert!(builder.window_tokens(15).key_offsets(false).build().is_ok());
}

#[test]
fn an_ageing_format_names_its_old_pages() {
    for (name, age) in [("k4v4+aged=k2.5v2", 512), ("k8v4+page=64+aged=k2.5v2+age=1000", 1000)] {
        let format: Format = name.parse().unwrap();
        let old = format.recent().to_builder().keys(Codec::Pairs(PairWidth::TwoAndHalf));
        let old = old.values(Codec::Pairs(PairWidth::Two)).build().unwrap();
        assert_eq!((format.ageing(), &*format.to_string()), (Some((old, age)), name));
        assert_eq!(toml::from_str(&toml::to_string(&format).unwrap()), Ok(format));
    }
    for (name, cause) in [
        ("k3v3+aged=k4v2", "a narrower format for old pages than `k3v3`, got `k4v2`"),
        ("k4v4+aged=k2v2+age=63", "an age of 64 to"),
        ("k4v4+age=1024", "`age` has no effect"),
        ("k4v4+aged=small", "none or a format's name"),
    ] {
        let error = name.parse::<Format>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_serialized_format_is_checked_when_read() {
    let format = "k8v2.5".parse::<Format>().unwrap().to_builder().page_tokens(64).build().unwrap();
    let text = toml::to_string(&format).unwrap();
    assert_eq!(toml::from_str(&text), Ok(format));

    let error = toml::from_str::<Format>(&text.replace("64", "65")).unwrap_err().to_string();
    assert!(error.contains("not 65"), "{error}");
}

#[test]
fn the_first_4_and_last_16_tokens_are_exact() {
    let format = Format::default();
    assert_eq!(format.coded_positions(100), 4..84);
    let layout =
        turboquant_core::Layout::new(format, turboquant_core::HeadShape::new(1, 64)).unwrap();
    let last = turboquant_core::Sight::causal(0);
    let exact = |visible: usize| layout.seen_by(visible - 1, last).exact.into_iter();
    assert!(exact(100).eq((0..4).chain(84..100)));
    assert!(exact(19).eq(0..19));
    assert!(exact(2).eq(0..2));
}

#[test]
fn any_format_has_a_name_that_parses_to_it() {
    let sides = Codec::all().flat_map(|keys| Codec::all().map(move |values| (keys, values)));
    for format in sides.flat_map(|(keys, values)| Format::new(keys, values)) {
        let wider = format.to_builder().window_tokens(40);
        let changed = [wider.seed(9).rotation(RotationKind::Dense), wider.seed(9), wider];
        for format in
            [format, changed.into_iter().find_map(|builder| builder.build().ok()).unwrap()]
        {
            assert_eq!(format.to_string().parse(), Ok(format));
        }
    }
    let name = |text: &str| text.parse::<ModelFormat>().unwrap().to_string();
    assert_eq!(name(" VLLM_4bit + Window = 128"), "vllm-4bit+window=128");
    assert_eq!(name("vllm-4bit-boundary+boundary=none"), "vllm-4bit");
    assert_eq!(name("turbo3+boundary=k8v4"), "turbo3+boundary=k8v4");
    assert_eq!(name("q4_0+rotation=hadamard"), "q4_0-rotated");
}

#[test]
fn a_wrong_part_of_a_name_is_named() {
    let cases = [
        ("vlm-4bit", "did you mean `vllm-4bit`?"),
        ("k4v4+windw=3", "unknown setting `windw`; did you mean `window`?"),
        ("k4v4+window=-1", "expected a number of tokens after `window=`, got `-1`"),
        ("k4v4+window=0", "key offsets need an exact window"),
        ("lloid4/int8", "did you mean `lloyd4`?"),
        ("int8/qjl3", "`qjl3` is not a codec of values"),
        ("kivi4+window=16", "at least a page, 32 tokens, not 16"),
        ("k16v16+rotation=dense", "`rotation` has no effect on `k16v16`"),
        ("paper-outlier+rotation=hadamard", "`rotation` has no effect"),
        ("vllm-4bit+seed=1", "`seed` has no effect on `vllm-4bit`"),
        ("q4_0+seed=1", "`seed` has no effect"),
        ("k16v4+offsets=on", "`offsets` has no effect"),
        ("k4v4+boundary=8", "differs by layer"),
    ];
    for (name, cause) in cases {
        let error = name.parse::<Format>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_boundary_is_the_first_and_last_two_layers() {
    let bits = |count| {
        let layers = "turbo2+boundary=8".parse::<ModelFormat>().unwrap().layers(count).unwrap();
        layers.iter().map(|format| format.keys().bits()).collect::<Vec<_>>()
    };
    assert_eq!(bits(6), [8.0, 8.0, 2.0, 2.0, 8.0, 8.0]);
    assert_eq!(bits(1), [8.0]);
}

#[test]
fn a_version_1_format_file_opens_however_it_was_saved() {
    let text = include_str!("../files/format-1.toml");
    let names = ["k8v4", "vllm-4bit+window=128", "qjl3/uniform2+page=64"];
    let expected = ModelFormat::per_layer(names.map(|name| name.parse().unwrap()).to_vec());
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("format.toml");
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), windows.as_bytes(), &utf16] {
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(ModelFormat::open(path.to_str().unwrap()).as_ref(), Ok(&expected));
    }
    assert_eq!(expected.layers(4), Err(FormatError::Layers { expected: 4, given: 3 }));

    std::fs::write(&path, "version = 1\nformat = 'k16v16+seed=3'").unwrap();
    assert_eq!(
        ModelFormat::load(&path),
        "k16v16".parse(),
        "a stored name opens with an idle setting"
    );

    for format in [expected, "turbo2-boundary+page=64".parse().unwrap()] {
        format.save(&path).unwrap();
        assert_eq!(ModelFormat::load(&path), Ok(format));
    }
    let faults = [
        ("version = 1", "version = 2", "not 2"),
        ("k8v4", "k9v4", "layer 0"),
        ("layers", "layer", "`layer`"),
    ];
    for (right, wrong, cause) in faults {
        std::fs::write(&path, text.replace(right, wrong)).unwrap();
        let error = ModelFormat::load(&path).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("format.toml"), "{error}");
    }
}
