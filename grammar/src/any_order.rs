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

/// The grammar without its marks, for another XGrammar. It allows all that this one does, and also members that are
/// missing, repeated or wrongly separated.
pub fn loosened(mut grammar: Value) -> Value {
    loosen(&mut grammar);
    grammar
}

fn loosen(format: &mut Value) {
    let is_marked = format["type"] == "sequence" && format["elements"][0]["token"] == Mark::AnyOrder.repr;
    if is_marked && let Some([_, first, later, members @ ..]) = format["elements"].as_array_mut().map(|it| &mut it[..])
    {
        let separator = json!({"type": "or", "elements": [first.take(), later.take()]});
        let members: Vec<Value> = members.iter_mut().skip(1).step_by(2).map(Value::take).collect();
        *format = match members.is_empty() {
            true => json!({"type": "const_string", "value": ""}),
            false => {
                let member = json!({"type": "or", "elements": Value::Array(members)});
                json!({"type": "star", "content": {"type": "sequence", "elements": [separator, member]}})
            }
        };
    }
    match format {
        // A schema is the user's, and may hold any JSON.
        Value::Object(fields) => fields.iter_mut().filter(|it| it.0 != "json_schema").for_each(|it| loosen(it.1)),
        Value::Array(items) => items.iter_mut().for_each(loosen),
        _ => {}
    }
}
