//! A format that structural tags lack: members in any order, none that is required left out.
//! XGrammar's own `any_order` only counts them.

use serde_json::{Value, json};

use crate::bridge::Mark;

/// The grammar doubles with each member that it keeps count of.
const MAX_COUNTED: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occurs {
    Once,
    AtMostOnce,
    Repeatedly,
}

/// `separators` come before the first member, and before each later one.
///
/// Of more than five members, the optional ones may be repeated. More than five that are required are taken five at a
/// time, each with the optional ones among them; any optional one may also come among the last.
pub fn any_order(separators: [Value; 2], members: Vec<(Occurs, Value)>) -> Value {
    let mark = |mark: Mark| json!({"type": "token", "token": mark.repr});
    let counts_all = members.iter().filter(|(occurs, _)| *occurs != Occurs::Repeatedly).count() <= MAX_COUNTED;
    let (mut groups, mut required) = (vec![Vec::new()], 0);
    for member in members {
        required += usize::from(member.0 == Occurs::Once);
        groups.resize(required.div_ceil(MAX_COUNTED).max(1), Vec::new());
        groups[required.saturating_sub(1) / MAX_COUNTED].push(member);
    }
    if let [early @ .., last] = &mut groups[..] {
        last.extend(early.iter().flatten().filter(|(occurs, _)| *occurs != Occurs::Once).cloned());
    }
    let marked = groups.into_iter().enumerate().map(|(index, group)| {
        let start = [mark(Mark::AnyOrder), separators[index.min(1)].clone(), separators[1].clone()];
        let members = group.into_iter().flat_map(|(occurs, format)| match occurs {
            Occurs::Once => [mark(Mark::Required), format],
            Occurs::AtMostOnce if counts_all => [mark(Mark::Optional), format],
            _ => [mark(Mark::Repeatable), format],
        });
        json!({"type": "sequence", "elements": start.into_iter().chain(members).collect::<Value>()})
    });
    match <[Value; 1]>::try_from(marked.collect::<Vec<_>>()) {
        Ok([only]) => only,
        Err(several) => json!({"type": "sequence", "elements": several}),
    }
}
