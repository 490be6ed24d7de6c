//! What templates use of Python's, and of Transformers' own, that MiniJinja lacks or does otherwise.

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use std::fmt::Write;

pub(super) fn add_to(environment: &mut Environment) {
    environment.set_unknown_method_callback(call_method);
    environment.add_filter("tojson", to_json);
    environment
        .add_function("raise_exception", |message: String| Err::<String, _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        let written = write!(text, "{}", chrono::Local::now().format(format));
        written.map(|()| text).map_err(|_| invalid(format!("`{format}` is not a format of dates")))
    });
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

fn call_method(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let word = || from_args::<(&str,)>(arguments).map(|(word,)| word);
    Ok(match (value.as_str(), method) {
        (Some(text), "rsplit") => {
            let (separator, most): (Option<&str>, Option<i64>) = from_args(arguments)?;
            let parts = most
                .and_then(|most| usize::try_from(most).ok())
                .map_or(usize::MAX, |most| most + 1);
            let pieces: Vec<&str> = match separator {
                Some(separator) => text.rsplitn(parts, separator).collect(),
                None => last_words(text, parts),
            };
            pieces.into_iter().rev().collect()
        }
        (Some(text), "partition") => {
            let word = word()?;
            text.split_once(word)
                .map_or([text, "", ""], |(a, b)| [a, word, b])
                .into_iter()
                .collect()
        }
        (Some(text), "rpartition") => {
            let word = word()?;
            text.rsplit_once(word)
                .map_or(["", "", text], |(a, b)| [a, word, b])
                .into_iter()
                .collect()
        }
        (Some(text), "removeprefix") => text.strip_prefix(word()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(word()?).unwrap_or(text).into(),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)?,
    })
}

/// From the end, with all that is left as the last of `parts`.
fn last_words(text: &str, parts: usize) -> Vec<&str> {
    let (mut rest, mut words) = (text.trim_end(), Vec::new());
    while !rest.is_empty() {
        let split = rest.rsplit_once(char::is_whitespace).filter(|_| words.len() + 1 < parts);
        let (before, word) = split.unwrap_or(("", rest));
        words.push(word);
        rest = before.trim_end();
    }
    words
}

/// The arguments of Python's `json.dumps`, which has spaces after its separators and escapes no HTML.
struct Json {
    is_ascii: bool,
    indent: Option<usize>,
    separators: [String; 2],
    is_sorted: bool,
}

fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get::<Option<u8>>("indent")?.map(usize::from);
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let json = Json {
        is_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
        indent,
        separators: separators.and_then(|pair| pair.try_into().ok()).unwrap_or(usual),
        is_sorted: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
    };
    options.assert_all_used()?;
    json.of(value, 0)
}

impl Json {
    fn of(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let [between, after_key] = &self.separators;
        let (ends, items): (_, Result<Vec<_>, Error>) = match value.kind() {
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.is_sorted {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let own = self.of(&value.get_item(key)?, depth + 1)?;
                    Ok(format!("{}{after_key}{own}", self.of(&key.to_string().into(), 0)?))
                };
                (["{", "}"], keys.iter().map(entry).collect())
            }
            ValueKind::Seq | ValueKind::Iterable => {
                (["[", "]"], value.try_iter()?.map(|item| self.of(&item, depth + 1)).collect())
            }
            _ => {
                let text =
                    serde_json::to_string(value).map_err(|error| invalid(error.to_string()))?;
                let escaped = |unit: u16| match u8::try_from(unit) {
                    Ok(byte @ ..0x7f) => char::from(byte).to_string(),
                    _ => format!("\\u{unit:04x}"),
                };
                return Ok(if self.is_ascii {
                    text.encode_utf16().map(escaped).collect()
                } else {
                    text
                });
            }
        };
        let items = items?;
        let line = |depth: usize| match self.indent.filter(|_| !items.is_empty()) {
            Some(indent) => format!("\n{}", " ".repeat(indent * depth)),
            None => String::new(),
        };
        let body = items.join(&format!("{between}{}", line(depth + 1)));
        Ok(format!("{}{}{body}{}{}", ends[0], line(depth + 1), line(depth), ends[1]))
    }
}
