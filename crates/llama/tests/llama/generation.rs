//! Templates, sampling, and where generation ends.

use crate::support::*;
use burn_turboquant::Format;
use serde_json::json;
use std::fs;
use turboquant_llama::{Checkpoint, Error, Generator, Message, Sampling, Tokenizer};
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.test:
        templates_render_as_python_would,
        sampling_follows_the_nucleus,
        generation_ends_at_a_stop_token_or_the_context,
        a_bad_prompt_leaves_the_cache_empty,
    );
}

fn templates_render_as_python_would() -> Outcome {
    let folder = edited("qwen3", json!({}));
    let write = |file, text: String| fs::write(folder.path().join(file), text);
    let vocab = json!({"?": 0, "<s>": 1, "</s>": 2, "USER": 3, "hello": 4, "reply": 5});
    let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "?"});
    let splitter = json!({"type": "CharDelimiterSplit", "delimiter": "|"});
    write("tokenizer.json", json!({"model": model, "pre_tokenizer": splitter}).to_string())?;
    write("generation_config.json", json!({"eos_token_id": [7, 2]}).to_string())?;
    let load = || Tokenizer::load(&Checkpoint::from_folder(folder.path())?);
    assert_eq!(load()?.stop_tokens(), [2, 7]);
    assert_eq!(load()?.encode_chat(&[Message::user("hello")])?, [4]);

    // Any whitespace that survived would turn a word into the unknown one.
    let template = "{{ bos_token }}|{% for m in messages %}\r\n  {% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}\r\n{{ m.role.upper() }}|{{ m['content'].strip() }}|{% endfor %}\r\n{% if add_generation_prompt %}reply{% endif %}\r\n";
    write(
        "tokenizer_config.json",
        json!({"bos_token": {"content": "<s>"}, "chat_template": "?"}).to_string(),
    )?;
    write("chat_template.jinja", template.into())?;
    assert_eq!(load()?.encode_chat(&[Message::user(" hello ")])?, [1, 3, 4, 5]);
    let refusal = load()?.encode_chat(&[Message::system("hello")]).unwrap_err().to_string();
    assert!(refusal.contains("no system role"), "{refusal}");
    Ok(())
}

fn sampling_follows_the_nucleus() -> Outcome {
    let logits = [0.1f32, 0.6, 0.3].map(f32::ln);
    let mut sampling = Sampling::random(1.0, 0.8, 1)?;
    let mut counts = [0; 3];
    for _ in 0..3000 {
        counts[sampling.choose(&logits)? as usize] += 1;
    }
    assert!(counts[0] == 0 && (1900..2100).contains(&counts[1]), "{counts:?}");

    assert_eq!(Sampling::greedy().choose(&logits)?, 1);
    assert!(matches!(Sampling::greedy().choose(&[0.0, f32::NAN]), Err(Error::NotFinite)));
    assert!(Sampling::random(-1.0, 1.0, 0).is_err() && Sampling::random(1.0, f32::NAN, 0).is_err());
    Ok(())
}

fn generation_ends_at_a_stop_token_or_the_context() -> Outcome {
    let model = load(reference("mistral"))?;
    let generate = |stop_tokens: &[u32]| {
        let mut cache = model.new_cache(Format::default())?;
        let mut generator =
            Generator::new(&model, &mut cache, vec![5; 100], Sampling::greedy()).until(stop_tokens);
        Ok::<_, Error>((generator.by_ref().collect::<Result<Vec<_>, _>>()?, generator.is_stopped()))
    };
    // Its context is 512 tokens, and the last token made is never run.
    let (tokens, is_stopped) = generate(&[])?;
    assert_eq!((tokens.len(), is_stopped), (413, false));
    assert_eq!(generate(&tokens[..1])?, (vec![], true));
    Ok(())
}

fn a_bad_prompt_leaves_the_cache_empty() -> Outcome {
    let model = load(reference("qwen3"))?;
    let cases = [
        (vec![], "there are no tokens to run the model on"),
        (vec![1, 48], "token 48 is outside the model's vocabulary of 48"),
        (vec![1; 257], "257 tokens do not fit in the model's context of 256"),
    ];
    for (prompt, message) in cases {
        let mut cache = model.new_cache(Format::default())?;
        let results: Vec<_> =
            Generator::new(&model, &mut cache, prompt, Sampling::greedy()).collect();
        assert!(
            matches!(&results[..], [Err(error)] if error.to_string() == message),
            "{results:?}"
        );
        assert!(cache.is_empty());
    }
    Ok(())
}
