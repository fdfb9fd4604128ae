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

/// The first of a question's numbers that the output has not used yet. Arguments mostly come in the order of their words.
pub fn unused_number(question: &[u32], output: &[u32], is_digits: impl Fn(u32) -> bool) -> Option<Found> {
    let starts = |text: &[u32]| -> Vec<u32> {
        text.chunk_by(|one, other| is_digits(*one) == is_digits(*other))
            .map(|run| run[0])
            .filter(|it| is_digits(*it))
            .collect()
    };
    let mut unused = starts(question);
    for used in starts(output) {
        unused.iter().position(|token| *token == used).map(|index| unused.remove(index));
    }
    let support = if unused.len() == 1 { Support::Alone } else { Support::Disputed };
    unused.first().map(|token| Found { token: *token, length: 1, support })
}

#[cfg(test)]
mod tests {
    use super::Support::*;
    use super::*;

    #[test]
    fn numbers_are_proposed_in_order_each_once() {
        let next = |output| unused_number(&[20, 1, 2, 20, 3, 20, 1], output, |token| token < 10).map(|it| it.token);
        assert_eq!([&[][..], &[1, 2], &[3, 20, 1], &[1, 20, 3, 20, 1]].map(next), [Some(1), Some(3), Some(1), None]);
    }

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
