//! Columns of text for people.

use std::fmt;

/// The first column is flush left, and the rest flush right.
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new(
        headings: impl IntoIterator<Item = impl ToString>,
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Self {
        let headings = headings.into_iter().map(|heading| heading.to_string()).collect();
        Self([headings].into_iter().chain(rows).collect())
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width =
            |column: usize| self.0.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<usize> = (0..self.0[0].len()).map(width).collect();
        let line = |row: &Vec<String>| {
            let cell = |(column, (text, &width)): (usize, (&String, &usize))| match column {
                0 => format!("{text:<width$}"),
                _ => format!("  {text:>width$}"),
            };
            row.iter().zip(&widths).enumerate().map(cell).collect::<String>()
        };
        f.write_str(&self.0.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}
