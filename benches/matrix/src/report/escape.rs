//! Names from result files stay text in what the report writes.

/// On one line, and with nothing that XML forbids.
fn printable(text: &str) -> impl Iterator<Item = char> {
    let is_odd = |letter: char| letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}');
    text.chars().map(move |letter| if is_odd(letter) { ' ' } else { letter })
}

pub(super) fn xml(text: &str) -> String {
    String::from_iter(printable(text))
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

/// For a cell of a table.
pub(super) fn markdown(text: &str) -> String {
    let escape =
        |letter| "\\`*_[]<>|&~$".contains(letter).then_some('\\').into_iter().chain([letter]);
    printable(text).flat_map(escape).collect()
}
