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
/// Of more than five members, the optional ones may be repeated. Of more than five that are required, each five in
/// turn may change places, and the optional ones come among the last five.
pub fn any_order(separators: [Value; 2], members: Vec<(Occurs, Value)>) -> Value {
    let mark = |mark: Mark| json!({"type": "token", "token": mark.repr});
    let counts_all = members.iter().filter(|(occurs, _)| *occurs != Occurs::Repeatedly).count() <= MAX_COUNTED;
    let (required, others): (Vec<_>, Vec<_>) = members.into_iter().partition(|(occurs, _)| *occurs == Occurs::Once);
    let (early, last) = required.split_at(required.len().saturating_sub(MAX_COUNTED));
    let groups = early.rchunks(MAX_COUNTED).rev().map(<[_]>::to_vec).chain([[last, &others].concat()]);
    let marked = groups.enumerate().map(|(index, group)| {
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
