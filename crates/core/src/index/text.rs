//! Vectors as text: GloVe's and word2vec's files, NumPy's, and the CSV of pandas and spreadsheets.
//! `docs/reference/commands.md` has the rules.

use super::Vectors;
use super::files::{TOO_LARGE, checked_dim, reserve};
use std::collections::HashSet;

/// Headings of a column that names the vectors.
const NAME_HEADINGS: [&str; 8] = ["id", "idx", "index", "key", "label", "name", "token", "word"];
/// From so many rows on, a first column of distinct integers beside fractions is no chance.
const SURE_ROWS: usize = 16;
/// Rows from which the separator and the columns of text are told.
const SAMPLE_ROWS: usize = 16;

struct Text<'a> {
    text: &'a str,
    /// Or else runs of spaces and tabs.
    delimiter: Option<u8>,
}

/// What a row holds.
struct Columns {
    width: usize,
    /// Those that are no values.
    labels: Vec<usize>,
    /// The one of them that names the vectors.
    word: Option<usize>,
}

/// What all rows show, but for those that may be comments.
#[derive(Default)]
struct Survey {
    rows: usize,
    /// The first few, each with the byte at which it starts.
    start: Vec<(usize, Vec<String>)>,
    /// These three leave out the first row, which may be a header.
    has_words: bool,
    has_fractions: bool,
    /// The first column, for as long as that has only integers.
    integers: Option<Vec<i64>>,
}

pub(super) fn read(bytes: &[u8]) -> Result<Vectors, String> {
    if !crate::can_allocate(bytes.len().saturating_mul(3)) {
        return Err(TOO_LARGE.into());
    }
    // word2vec cuts long words in the middle of a character.
    let text = encoding_rs::UTF_8.decode(bytes).0;
    if text.contains('\0') {
        return Err("it is not .npy, .fvecs or text".into());
    }
    let text = Text::new(&text);
    let survey = text.survey()?;
    let (header, columns) = text.columns(&survey)?;
    let dim = match columns.width - columns.labels.len() {
        0 => {
            return Err(format!(
                "line {} starts no table of numbers",
                text.line_at(survey.start[0].0)
            ));
        }
        dim => checked_dim(dim)?,
    };

    let (mut values, mut words) = (Vec::new(), Vec::new());
    reserve(&mut values, (survey.rows * dim).min(bytes.len()))?;
    reserve(&mut words, survey.rows)?;
    text.each_row(|start, fields| {
        let before = values.len();
        match (Some(start) == header, text.parse_row(fields, &columns, &mut values)) {
            (false, Ok(word)) if word.is_some() || !is_comment(fields) => words.extend(word),
            (false, Err(reason)) if !is_comment(fields) => {
                return Err(format!("line {}{reason}", text.line_at(start)));
            }
            _ => values.truncate(before),
        }
        Ok(())
    })?;
    match text.promised(&survey) {
        Some([count, _]) if count != words.len() => {
            Err(format!("its first line promises {count} vectors, and it has {}", words.len()))
        }
        _ => Ok(Vectors { dim, values, words: (!words.is_empty()).then_some(words) }),
    }
}

/// Unless it reads as a vector whose word is a hashtag.
fn is_comment(fields: &[&str]) -> bool {
    fields[0].starts_with('#')
}

impl<'a> Text<'a> {
    fn new(text: &'a str) -> Self {
        let lines = text.split(['\n', '\r']).map(str::trim);
        let lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        let sample: Vec<&str> = lines.take(SAMPLE_ROWS).collect();
        let separates = |&delimiter: &u8| {
            let own = Self { text, delimiter: Some(delimiter) };
            let has_numbers = |line: &&&str| {
                let later = line.split(char::from(delimiter)).skip(1);
                later.map(|field| field.trim_matches([' ', '"'])).any(|field| own.is_number(field))
            };
            2 * sample.iter().filter(has_numbers).count() >= sample.len()
        };
        Self { text, delimiter: [b';', b'\t', b','].into_iter().find(separates) }
    }

    /// Spreadsheets that write a decimal comma separate by something else.
    fn number(&self, field: &str) -> Option<f32> {
        let has_comma = matches!(self.delimiter, Some(b';' | b'\t'));
        field.parse().ok().or_else(|| field.replace(',', ".").parse().ok().filter(|_| has_comma))
    }

    fn is_number(&self, field: &str) -> bool {
        self.number(field).is_some()
    }

    fn line_at(&self, byte: usize) -> usize {
        let rest = self.text[byte..].trim_start_matches(['\n', '\r']);
        let before = &self.text[..self.text.len() - rest.len()];
        1 + before.matches('\n').count().max(before.matches('\r').count())
    }

    /// Gives `visit` the first byte and the fields of each row that has any.
    fn each_row(
        &self,
        mut visit: impl FnMut(usize, &[&str]) -> Result<(), String>,
    ) -> Result<(), String> {
        let mut visit = |start, fields: Vec<&str>| {
            let end = fields.iter().rposition(|field| !field.is_empty());
            end.map_or(Ok(()), |last| visit(start, &fields[..=last]))
        };
        let Some(delimiter) = self.delimiter else {
            let mut start = 0;
            return self.text.split(['\n', '\r']).try_for_each(|line| {
                start += line.len() + 1;
                visit(start - line.len() - 1, line.split_ascii_whitespace().collect())
            });
        };
        let mut builder = csv::ReaderBuilder::new();
        // Between tabs, a quotation mark is a word like any other.
        builder.delimiter(delimiter).quoting(delimiter != b'\t').has_headers(false).flexible(true);
        builder.from_reader(self.text.as_bytes()).records().try_for_each(|record| {
            let record = record.map_err(|error| error.to_string())?;
            let start = record.position().map_or(0, |position| position.byte() as usize);
            visit(start, record.iter().map(str::trim_ascii).collect())
        })
    }

    fn survey(&self) -> Result<Survey, String> {
        let mut survey = Survey { integers: Some(Vec::new()), ..Survey::default() };
        self.each_row(|start, fields| {
            if is_comment(fields) {
                return Ok(());
            } else if survey.rows < SAMPLE_ROWS {
                survey.start.push((start, fields.iter().map(|&field| field.into()).collect()));
            }
            if survey.rows > 0 {
                let is_fraction =
                    |field: &&str| self.is_number(field) && field.parse::<i64>().is_err();
                survey.has_words |= !fields[0].is_empty() && !self.is_number(fields[0]);
                survey.has_fractions = survey.has_fractions || fields[1..].iter().any(is_fraction);
                match (&mut survey.integers, fields[0].parse()) {
                    (Some(integers), Ok(integer)) => integers.push(integer),
                    _ => survey.integers = None,
                }
            }
            survey.rows += 1;
            Ok(())
        })?;
        Ok(survey)
    }

    /// word2vec starts with the number of vectors, and their length.
    fn promised(&self, survey: &Survey) -> Option<[usize; 2]> {
        let [(_, first), (_, second), ..] = &survey.start[..] else { return None };
        let sizes: Vec<_> =
            first.iter().flat_map(|field| field.split(' ')).map(str::parse).collect();
        match sizes[..] {
            [Ok(count), Ok(dim @ 2..)] if second.len() - 1 == dim => Some([count, dim]),
            _ => None,
        }
    }

    /// The first byte of any header, and the columns.
    fn columns(&self, survey: &Survey) -> Result<(Option<usize>, Columns), String> {
        let (start, first) = survey.start.first().ok_or("it has no vectors")?;
        if let Some([_, dim]) = self.promised(survey) {
            return Ok((Some(*start), Columns { width: dim + 1, labels: vec![0], word: Some(0) }));
        }
        let width = first.len();
        let cells = |column: usize| {
            let later = survey.start[1..].iter().filter_map(move |(_, row)| row.get(column));
            later.filter(|field| !field.is_empty())
        };
        let (numbered, is_headed) = self.headings(first, survey)?;
        let is_unnamed =
            |column: usize| first[column].is_empty() || first[column].starts_with("Unnamed: ");
        let is_label = |&column: &usize| {
            let heading = first[column].to_lowercase();
            let texts = cells(column).filter(|field| !self.is_number(field)).count();
            column < numbered.unwrap_or(0)
                || is_unnamed(column)
                || NAME_HEADINGS.contains(&&*heading)
                || heading.ends_with("_id")
                || 2 * texts > cells(column).count()
        };
        let mut labels: Vec<usize> =
            (0..width).filter(|column| is_headed && is_label(column)).collect();
        let own = (!is_headed).then_some(&*first[0]);
        if !labels.contains(&0)
            && numbered.is_none()
            && self.starts_with_words(own, width, survey)?
        {
            labels.insert(0, 0);
        }
        // The index that pandas adds names the vectors only if nothing else does.
        let filled =
            labels.iter().copied().filter(|&column| !is_headed || cells(column).count() > 0);
        let word = filled.min_by_key(|&column| is_unnamed(column));
        Ok((is_headed.then_some(*start), Columns { width, labels, word }))
    }

    /// The column from which the first row counts 0, 1, 2, as pandas heads columns that have no names, and
    /// whether that row is a header of any kind.
    fn headings(&self, first: &[String], survey: &Survey) -> Result<(Option<usize>, bool), String> {
        let is_csv = matches!(self.delimiter, Some(b',' | b';'));
        let from = first.iter().position(|field| self.is_number(field));
        let Some(from) = from else { return Ok((None, survey.rows > 1 && first.len() > 1)) };
        let counts = first[from..].iter().zip(0..).all(|(field, n)| *field == format!("{n}"))
            && first.len() - from >= if is_csv { 2 } else { 3 };
        match (counts && survey.rows > 1, survey.has_fractions || first[0].is_empty()) {
            (true, true) => Ok((Some(from), true)),
            (true, false) if is_csv => Err(
                "its first row counts 0, 1, 2, and may be a header or a vector; start the file with \
                 a row of names"
                    .into(),
            ),
            _ => Ok((None, false)),
        }
    }

    /// `own` is the first row's first field, unless that is a header's.
    fn starts_with_words(
        &self,
        own: Option<&str>,
        width: usize,
        survey: &Survey,
    ) -> Result<bool, String> {
        if survey.has_words || own.is_some_and(|field| !self.is_number(field)) {
            return Ok(true);
        }
        let own = own.map(str::parse::<i64>).transpose();
        let (Ok(own), Some(later), true) =
            (own, &survey.integers, survey.has_fractions && width > 2)
        else {
            return Ok(false);
        };
        let ids: Vec<i64> = own.into_iter().chain(later.iter().copied()).collect();
        let counts = |first: i64| ids.iter().copied().eq((first..).take(ids.len()));
        match ids.len() {
            rows if HashSet::<&i64>::from_iter(&ids).len() < rows => Ok(false),
            SURE_ROWS.. => Ok(true),
            2.. if counts(0) || counts(1) => Ok(true),
            3.. => {
                Err("its first column has integers, which may be ids or values; head it `id`, or \
                        write a value with a decimal point"
                    .into())
            }
            _ => Ok(false),
        }
    }

    /// Adds the row's values, and returns any word. An error goes on from "line N".
    fn parse_row(
        &self,
        fields: &[&str],
        Columns { width, labels, word }: &Columns,
        values: &mut Vec<f32>,
    ) -> Result<Option<String>, String> {
        // Some of GloVe's words have spaces.
        let spaces = fields.len().saturating_sub(*width);
        let may_be_long = self.delimiter.is_none() && labels == &[0];
        let is_word = may_be_long && !fields[1..=spaces].iter().any(|part| self.is_number(part));
        if fields.len() < *width || spaces > 0 && !is_word {
            let [given, dim] = [fields.len(), *width].map(|all| all.saturating_sub(labels.len()));
            return Err(format!(" has {given} values, and the first has {dim}"));
        }
        for (column, field) in fields[spaces..].iter().enumerate() {
            if !labels.contains(&column) {
                values.push(
                    self.number(field).ok_or_else(|| format!(": `{field}` is not a number"))?,
                );
            }
        }
        Ok(word.map(|column| fields[column..=column + spaces].join(" ")))
    }
}
