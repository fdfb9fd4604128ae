//! A mixture of experts. Between routing and mixing, buffers are *grouped*: they have a row for each token and expert
//! that it meets, in the order of the experts, so that each expert's weights are read once for all of its rows.

use crate::Backend;

#[derive(Clone, Copy, Debug)]
pub struct Mixture {
    pub experts: usize,
    /// A token meets this many: those with the highest scores, and of equal ones the first.
    pub active: usize,
    /// Whether their weights are the softmax of their own scores, and not a part of that of all.
    pub normalises: bool,
}

pub enum ExpertInput<'a, B: Backend> {
    /// A row for each token, which all of its experts read.
    Tokens(&'a B::Buffer),
    Grouped(&'a B::Buffer),
}
