//! Finds what has followed a sequence's last tokens before.

/// A longer match says no more.
pub const MAX_MATCH: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Support {
    /// It is the only match of its length.
    Alone,
    Agreed,
    Disputed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub token: u32,
    /// Of the match that it follows.
    pub length: usize,
    pub support: Support,
}

/// The allowed token that follows the longest match of the end of `tail` in `text`. Of several, it is the last, or the
/// first if it `prefers_first`.
pub fn find(text: &[u32], tail: &[u32], is_allowed: impl Fn(u32) -> bool, prefers_first: bool) -> Option<Found> {
    let (last, mut best) = (*tail.last()?, None::<Found>);
    for next in (1..text.len()).filter(|next| text[next - 1] == last && is_allowed(text[*next])) {
        let backwards = text[..next].iter().rev().zip(tail.iter().rev()).take(MAX_MATCH);
        let (token, length) = (text[next], backwards.take_while(|(one, other)| one == other).count());
        match &mut best {
            Some(best) if best.length > length => {}
            Some(best) if best.length == length => {
                let is_agreed = best.token == token && best.support != Support::Disputed;
                best.support = if is_agreed { Support::Agreed } else { Support::Disputed };
                best.token = if prefers_first { best.token } else { token };
            }
            _ => best = Some(Found { token, length, support: Support::Alone }),
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::Support::*;
    use super::*;

    #[test]
    fn the_longest_match_wins_among_those_that_the_mask_allows() {
        let text = [1, 2, 3, 9, 2, 4, 8, 2, 4, 7, 1];
        for (tail, barred, prefers_first, want) in [
            (&[0, 1, 2][..], 0, false, Some((3, 2, Alone))),
            (&[1, 2], 3, false, Some((4, 1, Agreed))),
            (&[2], 0, false, Some((4, 1, Disputed))),
            (&[2], 0, true, Some((3, 1, Disputed))),
            (&[7, 1], 2, false, None),
            (&[5], 0, false, None),
        ] {
            let found = find(&text, tail, |token| token != barred, prefers_first);
            assert_eq!(found.map(|it| (it.token, it.length, it.support)), want, "{tail:?}");
        }
    }
}
