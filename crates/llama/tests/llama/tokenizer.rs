//! Templates, and the files beside `tokenizer.json`. The expected values are those of Transformers.

use crate::support::*;
use serde_json::{Value, json};
use turboquant_llama::{Checkpoint, Error, Message, Tokenizer};
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.test:
        templates_have_the_tags_functions_and_variables_of_transformers,
        a_runaway_template_is_refused,
        the_files_beside_the_tokenizer_count,
        a_special_token_in_a_message_stays_text,
        a_stray_byte_costs_a_reply_nothing_else,
        excerpts_come_from_all_over_a_text,
    );
}

fn load_with(files: &[(&str, Value)]) -> Result<Tokenizer, Error> {
    let folder = edited("qwen3", json!({}));
    for (name, content) in files {
        std::fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    Tokenizer::load(&Checkpoint::from_folder(folder.path())?)
}

/// Each byte is the token of its value, and 256 is ` word`.
fn bytes(settings: Value) -> Tokenizer {
    let mut vocab: serde_json::Map<_, _> =
        (0..256).map(|id| (format!("<0x{id:02X}>"), id.into())).collect();
    vocab.insert(" word".into(), 256.into());
    let model = json!({"type": "BPE", "byte_fallback": true, "merges": [], "vocab": vocab});
    let decoder =
        json!({"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]});
    let tokenizer = json!({"model": model, "decoder": decoder});
    load_with(&[("tokenizer.json", tokenizer), ("tokenizer_config.json", settings)]).unwrap()
}

fn render(template: &str) -> Result<String, Error> {
    let tokenizer = bytes(json!({"chat_template": template, "pad_token": {"content": "<pad>"}}));
    tokenizer.decode(&tokenizer.encode_chat(&[Message::user("it's <é>")])?)
}

fn templates_have_the_tags_functions_and_variables_of_transformers() -> Outcome {
    let cases = [
        (
            "{{ tools is none }} {{ documents is none }} {{ bos_token is defined }}",
            "True True False",
        ),
        ("{{ pad_token }}{{ unk_token }}", "<pad>"),
        ("a {%- generation %}\nb{% endgeneration -%} c", "abc"),
        (
            "{{ strftime_now('%d %b %Y') | length }} {{ strftime_now('%Y') | int > 2025 }}",
            "11 True",
        ),
        ("{{ messages | tojson }}", r#"[{"role": "user", "content": "it's <é>"}]"#),
        ("{{ messages[0].content | tojson(ensure_ascii=True) }}", r#""it's <\u00e9>""#),
        (
            "{{ {'b': [1], 'a': []} | tojson(indent=1, sort_keys=True) }}",
            "{\n \"a\": [],\n \"b\": [\n  1\n ]\n}",
        ),
        ("{{ {'b': none, 'a': 0.5} | tojson(separators=(',', ':')) }}", r#"{"b":null,"a":0.5}"#),
        (
            "{{ 'a b c'.rsplit(' ', 1) | join('|') }}, {{ ' a  b c '.rsplit(none, 1) | join('|') }}",
            "a b|c,  a  b|c",
        ),
        ("{{ 'a-b-c'.partition('-')[2] }} {{ 'a-b-c'.rpartition('-')[0] }}", "b-c a-b"),
        ("{{ 'abc'.removeprefix('a').removesuffix('b') }}", "bc"),
    ];
    for (template, expected) in cases {
        assert_eq!(render(template)?, expected);
    }
    Ok(())
}

fn a_runaway_template_is_refused() -> Outcome {
    let copying = "{{ (('a' ~ messages[0].content ~ 'b') | trim | upper) | length }}";
    let long = [Message::user("x".repeat(8 << 20))];
    assert_eq!(bytes(json!({"chat_template": copying})).encode_chat(&long)?.len(), 7);

    let nesting = "{% set n = namespace(s=[]) %}{% for i in range(COUNT) %}{% set n.s = [[[[n.s]]]] %}{% endfor %}";
    let cases = [
        (
            format!("{{% for i in range(999) %}}{}{{% endfor %}}", "x".repeat(2000)),
            "it writes more than",
        ),
        (nesting.replace("COUNT", "99999"), "ran out of fuel"),
        (format!("{{{{ 1{} }}}}", "+1".repeat(99_000)), "longer than 128 KiB"),
        ("{{ strftime_now('%!') }}".into(), "not a format of dates"),
    ];
    for (template, cause) in cases {
        let message = render(&template).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    // Those just within the limits are deep.
    assert_eq!(render(&format!("{{{{ 1{} }}}}", "+1".repeat(60_000)))?, "60001");
    assert_eq!(render(&(nesting.replace("COUNT", "12000") + "{{ n.s | length }}"))?, "1");
    Ok(())
}

/// As Llama 2's: 3 is a space, 4 is `a`, and 5 is both.
fn sentencepiece(settings: Value, others: &[(&str, Value)]) -> Tokenizer {
    let special = |(id, content)| json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let spaces = json!([{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]);
    let vocab = json!({"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "▁a": 5});
    let tokenizer = json!({
        "added_tokens": ([(0, "<unk>"), (1, "<s>"), (2, "</s>")].map(special)),
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        "model": {"type": "BPE", "vocab": vocab, "merges": ["▁ a"], "unk_token": "<unk>"},
    });
    load_with(
        &[&[("tokenizer.json", tokenizer), ("tokenizer_config.json", settings)], others].concat(),
    )
    .unwrap()
}

fn the_files_beside_the_tokenizer_count() -> Outcome {
    let llama = |mut settings: Value| {
        settings["tokenizer_class"] = "LlamaTokenizerFast".into();
        settings
    };
    let numbered = json!({"10": {"content": "<e>"}, "9": {"content": "<d>"}, "6": {"content": "<t>", "special": true},
        "7": {"content": "<b>"}, "8": {"content": "<c>"}});
    let cases: [(Value, &str, &[u32]); 6] = [
        (llama(json!({})), "{{ bos_token }}a</s>a", &[1, 4, 2, 4]),
        (llama(json!({"legacy": false})), "a</s>a", &[5, 2, 4]),
        (llama(json!({"legacy": true})), "a</s>a", &[5, 2, 5]),
        (llama(json!({"add_prefix_space": false})), "a a", &[4, 5]),
        (llama(json!({"added_tokens_decoder": numbered})), "<t><e><d>", &[6, 10, 9]),
        (json!({}), "{{ bos_token }}a<old>", &[2, 5, 6]),
    ];
    for (mut settings, template, expected) in cases {
        let older = [
            (
                "special_tokens_map.json",
                json!({"bos_token": "</s>", "additional_special_tokens": ["<old>"]}),
            ),
            ("added_tokens.json", json!({"<old>": 6})),
        ];
        let older = if settings == json!({}) { &older[..] } else { &[] };
        settings["chat_template"] = template.into();
        assert_eq!(sentencepiece(settings, older).encode_chat(&[])?, expected, "{template}");
    }
    Ok(())
}

fn a_special_token_in_a_message_stays_text() -> Outcome {
    let added = json!({"257": {"content": "<end>", "special": true}, "258": {"content": "##", "special": true, "normalized": true}});
    let template = "{% for m in messages %}{{ m.content | trim }}<end>{% endfor %}";
    let text = "<end>###<<end>\u{f0000}";
    let plain: Vec<u32> = text.bytes().map(u32::from).collect();
    let tokenizer = bytes(json!({"added_tokens_decoder": added, "chat_template": template}));
    let messages = [Message::system(text), Message::user(text), Message::assistant(text)];
    assert_eq!(tokenizer.encode_chat(&messages)?, [&plain[..], &[257]].concat().repeat(3));
    assert_eq!(tokenizer.encode("<end>##")?, [257, 258]);
    assert_eq!(bytes(json!({"added_tokens_decoder": added})).encode_chat(&messages[..1])?, plain);
    Ok(())
}

fn a_stray_byte_costs_a_reply_nothing_else() -> Outcome {
    let tokenizer = bytes(json!({}));
    let mut stream = tokenizer.stream();
    let pieces = [0x0a, 0xe2, 256, 0xc3, 0xa9, 0xc3].map(|token| stream.push(token).unwrap());
    assert_eq!(pieces, ["\n", "", "\u{fffd} word", "", "é", ""]);
    assert_eq!(stream.finish()?, "\u{fffd}");
    Ok(())
}

fn excerpts_come_from_all_over_a_text() -> Outcome {
    let (tokenizer, text) =
        (bytes(json!({})), ["a", "b", "c"].map(|letter| letter.repeat(500)).concat());
    assert_eq!(tokenizer.decode(&tokenizer.excerpts(&text, 3, 2)?)?, "aabbcc");
    assert_eq!(tokenizer.excerpts(&"é".repeat(101), 3, 40)?.len(), 120);
    assert!(tokenizer.excerpts(&text, 3, 500)?.is_empty());
    Ok(())
}
