use turboquant_core::{Codec, Format, FormatError, PairWidth, Preset};

#[test]
fn names_round_trip() {
    for keys in Codec::by_width() {
        for values in Codec::by_width() {
            let format = Format::new(keys, values);
            assert_eq!(format.to_string().parse(), Ok(format));
        }
    }
    assert_eq!(Format::default().to_string(), "k4v4");
    assert_eq!(Format::default().to_builder().seed(1).build().unwrap().to_string(), "k4v4+");
}

#[test]
fn names_are_read_as_people_type_them() {
    let expected = Format::new(Codec::Pairs(PairWidth::ThreeAndHalf), Codec::Int8);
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
    assert_eq!(Preset::all()[0].format, Format::default());
    for Preset { name, format, .. } in Preset::all() {
        assert_eq!(*name, format!("k{}v{}", format.keys().bits(), format.values().bits()));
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
    assert!(format.exact_positions(100).eq((0..4).chain(84..100)));
    assert!(format.exact_positions(19).eq(0..19));
    assert!(format.exact_positions(2).eq(0..2));
}
