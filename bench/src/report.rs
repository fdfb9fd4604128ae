//! A run's figures, as a table or JSON.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::client::Outcome;
use crate::score::Expected;

#[derive(Serialize)]
pub struct Report {
    pub completed: usize,
    pub failed: usize,
    pub first_error: Option<String>,
    ended_in_calls: usize,
    invalid_calls: usize,
    /// By BFCL category. A request that failed is wrong.
    accuracy: BTreeMap<&'static str, Score>,
    seconds: f64,
    prompt_tokens: u64,
    cached_tokens: u64,
    output_tokens: u64,
    speculation: Option<Speculation>,
    requests_per_second: f64,
    output_tokens_per_second: f64,
    total_tokens_per_second: f64,
    ttft_ms: Option<Summary>,
    tpot_ms: Option<Summary>,
    itl_ms: Option<Summary>,
    e2e_ms: Option<Summary>,
}

#[derive(Serialize)]
struct Speculation {
    acceptance_rate: f64,
    /// Of all steps that gave a request a token, the one that read its prompt too.
    tokens_per_step: f64,
}

#[derive(Default, Serialize)]
struct Score {
    right: usize,
    requests: usize,
    /// The cases' ids.
    wrong: Vec<String>,
}

#[derive(Debug, PartialEq, Serialize)]
struct Summary {
    mean: f64,
    median: f64,
    p99: f64,
}

impl Summary {
    /// Percentiles are interpolated between the two nearest samples.
    fn of(samples: impl Iterator<Item = Duration>) -> Option<Self> {
        let mut ms: Vec<f64> = samples.map(|sample| sample.as_nanos() as f64 / 1e6).collect();
        ms.sort_by(f64::total_cmp);
        let last = ms.len().checked_sub(1)? as f64;
        let at = |rank: f64| ms[rank as usize] + (ms[rank.ceil() as usize] - ms[rank as usize]) * rank.fract();
        Some(Self { mean: ms.iter().sum::<f64>() / ms.len() as f64, median: at(0.5 * last), p99: at(0.99 * last) })
    }
}

impl Report {
    pub(crate) fn new(outcomes: Vec<(Result<Outcome, String>, Option<Expected>)>, elapsed: Duration) -> Self {
        let (outcomes, answers): (Vec<_>, Vec<_>) = outcomes.into_iter().unzip();
        let mut accuracy: BTreeMap<_, Score> = BTreeMap::new();
        for (outcome, expected) in outcomes.iter().zip(answers).filter_map(|(outcome, it)| Some((outcome, it?))) {
            let score = accuracy.entry(expected.category).or_default();
            let is_right = outcome.as_ref().is_ok_and(|outcome| expected.is_met_by(outcome.calls()));
            (score.right, score.requests) = (score.right + usize::from(is_right), score.requests + 1);
            score.wrong.extend((!is_right).then_some(expected.id));
        }
        accuracy.values_mut().for_each(|score| score.wrong.sort());
        let done = || outcomes.iter().flatten();
        let (seconds, completed) = (elapsed.as_secs_f64(), done().count());
        let (prompt_tokens, output_tokens): (u64, u64) =
            (done().map(|it| it.prompt_tokens).sum(), done().map(|it| it.output_tokens).sum());
        let (drafted, accepted): (u64, u64) =
            (done().map(|it| it.drafted_tokens).sum(), done().map(|it| it.accepted_tokens).sum());
        let per_token = |it: &Outcome| {
            (it.end_to_end - *it.arrivals.first()?).checked_div(it.output_tokens.saturating_sub(1) as u32)
        };
        Self {
            completed,
            failed: outcomes.len() - completed,
            first_error: outcomes.iter().find_map(|outcome| outcome.as_ref().err().cloned()),
            ended_in_calls: done().filter(|it| it.ended_in_calls()).count(),
            invalid_calls: done().map(|it| it.invalid_calls).sum(),
            accuracy,
            seconds,
            prompt_tokens,
            cached_tokens: done().map(|it| it.cached_tokens).sum(),
            output_tokens,
            speculation: (drafted > 0).then(|| Speculation {
                acceptance_rate: accepted as f64 / drafted as f64,
                tokens_per_step: output_tokens as f64 / output_tokens.saturating_sub(accepted) as f64,
            }),
            requests_per_second: completed as f64 / seconds,
            output_tokens_per_second: output_tokens as f64 / seconds,
            total_tokens_per_second: (prompt_tokens + output_tokens) as f64 / seconds,
            ttft_ms: Summary::of(done().filter_map(|it| it.arrivals.first().copied())),
            tpot_ms: Summary::of(done().filter_map(per_token)),
            itl_ms: Summary::of(done().flat_map(|it| it.arrivals.windows(2).map(|pair| pair[1] - pair[0]))),
            e2e_ms: Summary::of(done().map(|it| it.end_to_end)),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "requests         {} completed, {} failed, in {:.2} s", self.completed, self.failed, self.seconds)?;
        writeln!(
            f,
            "tool calls       {} requests ended in calls; {} calls were invalid",
            self.ended_in_calls, self.invalid_calls
        )?;
        for (category, Score { right, requests, .. }) in &self.accuracy {
            writeln!(f, "accuracy         {right} of {requests} right in {category}")?;
        }
        writeln!(
            f,
            "tokens           {} in ({} cached), {} out",
            self.prompt_tokens, self.cached_tokens, self.output_tokens
        )?;
        if let Some(Speculation { acceptance_rate, tokens_per_step }) = self.speculation {
            writeln!(
                f,
                "drafts           {:.0}% accepted; {tokens_per_step:.2} tokens a step",
                acceptance_rate * 100.0
            )?;
        }
        writeln!(f, "requests/s       {:.3}", self.requests_per_second)?;
        writeln!(f, "output tokens/s  {:.1}", self.output_tokens_per_second)?;
        writeln!(f, "total tokens/s   {:.1}", self.total_tokens_per_second)?;
        write!(f, "\n{:<12}{:>11}{:>11}{:>11}", "ms", "mean", "median", "p99")?;
        for (name, summary) in
            [("TTFT", &self.ttft_ms), ("TPOT", &self.tpot_ms), ("ITL", &self.itl_ms), ("end to end", &self.e2e_ms)]
        {
            match summary {
                Some(Summary { mean, median, p99 }) => write!(f, "\n{name:<12}{mean:>11.1}{median:>11.1}{p99:>11.1}")?,
                None => write!(f, "\n{name:<12}{0:>11}{0:>11}{0:>11}", "-")?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latencies_follow_their_definitions_and_failures_count_for_nothing() {
        let arrivals = [100, 110, 140].map(Duration::from_millis).to_vec();
        let outcome = Outcome { end_to_end: arrivals[2], arrivals, output_tokens: 5, ..Outcome::default() };
        let no_call = |id: &str| Some(Expected { category: "c", id: id.into(), calls: Vec::new() });
        let report = Report::new(
            vec![(Err("refused".into()), no_call("a")), (Ok(outcome), no_call("b"))],
            Duration::from_secs(2),
        );
        assert_eq!((report.accuracy["c"].right, &report.accuracy["c"].wrong[..]), (1, &["a".to_owned()][..]));
        assert_eq!((report.failed, report.requests_per_second, report.output_tokens_per_second), (1, 0.5, 2.5));
        assert_eq!([report.ttft_ms, report.tpot_ms, report.e2e_ms].map(|it| it.unwrap().median), [100.0, 10.0, 140.0]);
        assert_eq!(report.itl_ms, Some(Summary { mean: 20.0, median: 20.0, p99: 29.8 }));
    }
}
