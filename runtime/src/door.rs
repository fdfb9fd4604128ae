//! Where a request becomes a sequence of a serving placement.

use std::sync::Arc;

use rouse_api::rpc::{Allowance, GenerateRequest, Revision};
use tokio::sync::mpsc;
use tonic::Status;

use crate::adapters::{Adapter, Shelf};
use crate::admission::Admission;
use crate::grammars::Grammars;
use crate::guide::{Guide, Nudge};
use crate::load::Packed;
use crate::sequel::{Sequel, Spellings};
use crate::sequence::{Reply, Sequence};

pub struct Door {
    pub adapters: Shelf,
    pub admission: Admission,
    grammars: Arc<Grammars>,
    spellings: Arc<Spellings>,
}

impl Door {
    pub fn new(allowance: &Allowance, revision: Revision, model: &Packed, grammars: Arc<Grammars>) -> Self {
        let config = &model.configs.target;
        let admission = Admission::new(allowance, config.vocab_size, config.is_encoder());
        let (adapters, spellings) = (Shelf::new(revision, config.clone()), Spellings::new(model.notes.clone()));
        Self { adapters, admission, grammars, spellings }
    }

    pub fn admit(
        &self,
        mut request: GenerateRequest,
        adapter: Option<Adapter>,
        nudge: Nudge,
    ) -> Result<(Sequence, mpsc::Receiver<Reply>), Status> {
        let place = self.admission.admit(&request)?;
        let grammar = request.grammar.take().map(|text| self.grammars.get(text)).transpose()?;
        let guide = grammar.map(|grammar| Guide::new(grammar, request.generated.clone(), nudge));
        let sequel = request.sequel.take().map(|terms| Sequel { terms, spellings: self.spellings.clone() });
        Ok(Sequence::new(request, adapter, self.admission.max_context, guide, sequel, place))
    }
}
