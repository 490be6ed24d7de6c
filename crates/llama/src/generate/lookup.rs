//! Guessing how a text goes on, from what followed its last tokens before.

/// The most tokens that are matched.
const LONGEST_MATCH: usize = 4;
/// Past this depth a draft would read exactly what decoding reads through its codes.
pub(super) const MOST_TOKENS: usize = 16;
const MOST_BRANCHES: usize = 3;

/// Its first token is the text's last, and the rest are guesses.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Tree {
    pub tokens: Vec<u32>,
    pub parents: Vec<Option<usize>>,
}

impl Tree {
    /// Of up to `room` tokens, with branches if it `may_branch`. `text` is not empty.
    pub fn of(text: &[u32], room: usize, may_branch: bool) -> Self {
        let (&last, room) = (text.last().expect("there is a token"), room.min(MOST_TOKENS));
        let matched = |end: usize| {
            let pairs = text[..end].iter().rev().zip(text.iter().rev());
            pairs.take(LONGEST_MATCH).take_while(|(earlier, own)| earlier == own).count()
        };
        let mut matches: Vec<_> = (1..text.len())
            .map(|end| (matched(end), end))
            .filter(|&(count, _)| count > 0)
            .collect();
        matches.sort_unstable_by(|a, b| b.cmp(a));

        let mut tree = Self { tokens: vec![last], parents: vec![None] };
        for (count, end) in matches.into_iter().take(if may_branch { MOST_BRANCHES } else { 1 }) {
            // A longer match is trusted for longer.
            let mut node = 0;
            for &token in text[end..].iter().take(5 * count / 2) {
                node = match tree.child(node, token) {
                    Some(child) => child,
                    None if tree.tokens.len() >= room => break,
                    None => {
                        tree.tokens.push(token);
                        tree.parents.push(Some(node));
                        tree.tokens.len() - 1
                    }
                };
            }
        }
        tree
    }

    pub fn child(&self, parent: usize, token: u32) -> Option<usize> {
        (0..self.tokens.len())
            .find(|&node| self.parents[node] == Some(parent) && self.tokens[node] == token)
    }
}

#[test]
fn the_longest_match_comes_first_and_branches_share_their_start() {
    let text = [1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2];
    let tree = Tree::of(&text, 16, true);
    assert_eq!(tree.tokens, [2, 3, 4, 5, 9, 2, 6]);
    assert_eq!(tree.parents, [None, Some(0), Some(1), Some(2), Some(3), Some(4), Some(1)]);
    assert_eq!(Tree::of(&text, 3, false).tokens, [2, 3, 4]);
    assert_eq!(Tree::of(&[7], 16, true).tokens, [7]);
}
