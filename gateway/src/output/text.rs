//! Two filters that hold back the end of a stream until its meaning is certain.

/// Turns bytes into text without splitting a character.
#[derive(Clone, Default)]
pub struct Utf8 {
    held: Vec<u8>,
}

impl Utf8 {
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend_from_slice(bytes);
        let is_unfinished = |tail: &&[u8]| str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let tail = self.held.utf8_chunks().last().map(|chunk| chunk.invalid()).filter(is_unfinished);
        let certain = self.held.len() - tail.map_or(0, <[u8]>::len);
        String::from_utf8_lossy(self.held.drain(..certain).as_slice()).into_owned()
    }
}

/// Ends a text before the first stop string.
#[derive(Clone)]
pub struct StopStrings {
    stops: Vec<String>,
    held: String,
    /// The one that has ended it.
    pub met: Option<String>,
}

impl StopStrings {
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, held: String::new(), met: None }
    }

    pub fn push(&mut self, text: &str) -> String {
        self.held += text;
        // The one that ends first, so that the split into tokens makes no difference.
        let found =
            self.stops.iter().filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start))).min();
        if let Some((end, start)) = found {
            self.met = Some(self.held[start..end].to_owned());
            self.held.truncate(start);
            return self.flush();
        }
        let may_begin_stop = |start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[*start..]));
        let certain = self.held.char_indices().map(|(start, _)| start).find(may_begin_stop).unwrap_or(self.held.len());
        self.held.drain(..certain).collect()
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn characters_come_out_whole_and_bad_bytes_do_not_block_the_rest() {
        let mut utf8 = Utf8::default();
        let texts: Vec<String> = b"\xf0\x9f\xab\x96\xffa\xe7b".iter().map(|byte| utf8.push(&[*byte])).collect();
        assert_eq!(texts, ["", "", "", "🫖", "\u{fffd}", "a", "", "\u{fffd}b"]);
    }

    #[test]
    fn a_text_ends_at_the_same_place_wherever_it_is_split() {
        for (text, want, stops) in
            [("né ab aEND x", "né ab a", Some("END")), ("xabcd", "xab", Some("c")), ("né EN", "né EN", None)]
        {
            for (split, _) in text.char_indices() {
                let mut filter = StopStrings::new(vec!["END".into(), "abcd".into(), "c".into()]);
                let mut out = filter.push(&text[..split]);
                if filter.met.is_none() {
                    out += &filter.push(&text[split..]);
                }
                assert_eq!((&*(out + &filter.flush()), filter.met.as_deref()), (want, stops), "{text} at {split}");
            }
        }
    }
}
