//! Every combination of some choices.

/// Replaces each of `items` by a copy for each of `choices`. With none, they stay as they are.
pub fn vary<T: Clone, C: Clone>(items: &mut Vec<T>, choices: &[C], set: impl Fn(&mut T, C)) {
    if choices.is_empty() {
        return;
    }
    for item in std::mem::take(items) {
        items.extend(choices.iter().map(|choice| {
            let mut item = item.clone();
            set(&mut item, choice.clone());
            item
        }));
    }
}
