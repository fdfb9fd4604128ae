//! YAML or JSON as people save it: with a byte-order mark, CRLF, comments and empty documents.

use serde::de::DeserializeOwned;

/// In one file.
const MAX_DOCUMENTS: usize = 100_000;

pub struct Flaw {
    /// It ends with the place, if there is one.
    pub cause: String,
    pub line: Option<u64>,
}

/// Those that are not empty.
pub fn documents<T: DeserializeOwned>(content: &[u8]) -> Result<Vec<T>, Flaw> {
    let text = str::from_utf8(content).map_err(|error| {
        let line = content[..error.valid_up_to()].split(|byte| *byte == b'\n').count() as u64;
        Flaw { cause: format!("save it as UTF-8, which it is not at line {line}"), line: Some(line) }
    })?;
    // Files that were joined may each have a mark.
    let text = text.replace("\n\u{feff}", "\n");
    let mut options = serde_saphyr::Options::default();
    options.with_snippet = false;
    if let Some(budget) = &mut options.budget {
        (budget.max_documents, budget.max_nodes, budget.max_events) = (MAX_DOCUMENTS, usize::MAX, usize::MAX);
        // One anchor for the scaling of every model is an ordinary file.
        budget.enforce_alias_anchor_ratio = false;
    }
    serde_saphyr::from_str_multiple_with_options(&text, options)
        .map_err(|error| Flaw { cause: error.to_string(), line: error.location().map(|place| place.line()) })
}
