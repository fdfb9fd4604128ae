//! Draws requests from a trace, a window at a time, so that a long replay needs little memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_distr::{Binomial, Distribution};

use super::trace::{Gaps, Trace, WINDOW_SECONDS, Window};
use crate::machine::prefetch;
use crate::sim::Request;

/// Requests are sorted about this many at a time, which fit the cache however dense the traffic is.
const REQUESTS_PER_SLICE: usize = 800;

/// Which part of a trace is replayed, and how.
#[derive(Clone, Debug)]
pub struct Selection {
    pub span: Range<Duration>,
    /// Each request is kept with a chance of one in this many. Below 1, requests are repeated.
    pub divide_rates: f64,
    /// If set, clients are left out or repeated to make this many. A copy's windows are rotated in time.
    pub models: Option<usize>,
    /// For a trace that has no lengths.
    pub input_tokens: u32,
    pub output_tokens: u32,
    pub seed: u64,
}

#[derive(Clone)]
struct Caller<'a> {
    name: String,
    /// Those in which it makes any request, and how many.
    windows: Rc<BTreeMap<u64, (&'a Window, usize)>>,
    rotation: u64,
}

/// The clients that make any request in a selection.
pub struct Traffic<'a> {
    callers: Vec<Caller<'a>>,
    numbers: Range<u64>,
    selection: Selection,
}

impl<'a> Traffic<'a> {
    pub fn new(trace: &'a Trace, selection: Selection) -> Self {
        let mut rng = StdRng::seed_from_u64(selection.seed);
        let window = |time: Duration| time.as_secs_f64() / WINDOW_SECONDS;
        let numbers = window(selection.span.start) as u64..window(selection.span.end).ceil() as u64;
        let caller = |(name, windows): (&String, &'a BTreeMap<u64, Window>)| {
            let counted = windows
                .range(numbers.clone())
                .map(|(number, it)| (*number, (it, it.count(selection.divide_rates, &mut rng))));
            let windows: BTreeMap<_, _> = counted.filter(|(_, (_, count))| *count > 0).collect();
            (!windows.is_empty()).then(|| Caller { name: name.clone(), windows: Rc::new(windows), rotation: 0 })
        };
        let mut callers: Vec<Caller<'a>> = trace.clients.iter().filter_map(caller).collect();
        let originals = callers.len();
        callers.truncate(selection.models.unwrap_or(originals));
        for index in originals..selection.models.filter(|_| originals > 0).unwrap_or_default() {
            callers.push(Caller {
                rotation: rng.random_range(0..numbers.end - numbers.start),
                ..callers[index % originals].clone()
            });
        }
        Self { callers, numbers, selection }
    }

    /// In the order by which requests name their models. A copy has its original's name.
    pub fn clients(&self) -> impl Iterator<Item = &str> {
        self.callers.iter().map(|caller| caller.name.as_str())
    }

    pub fn length(&self) -> Duration {
        self.selection.span.end - self.selection.span.start
    }

    /// The same requests each time, in order of time, which counts from the selection's start.
    pub fn requests(&self) -> impl Iterator<Item = Request> {
        let mut rng = StdRng::seed_from_u64(self.selection.seed);
        self.numbers.clone().flat_map(move |number| self.draw(number, &mut rng)).flat_map(|mut slice| {
            slice.sort_by_key(|request| request.at);
            slice
        })
    }

    /// A window's requests, by slice of time. The slices are in order, and what is in each is not.
    fn draw(&self, number: u64, rng: &mut StdRng) -> Vec<Vec<Request>> {
        let Selection { ref span, input_tokens, output_tokens, .. } = self.selection;
        let (first, windows) = (self.numbers.start, self.numbers.end - self.numbers.start);
        let window_of = |it: &Caller<'a>| it.windows.get(&(first + (number - first + it.rotation) % windows)).copied();
        let called: Vec<_> = self.callers.iter().map(window_of).collect();
        let last = called.iter().flatten().map(|(_, count)| count).sum::<usize>() / REQUESTS_PER_SLICE;
        let slices_per_second = (last + 1) as f64 / WINDOW_SECONDS;
        let mut slices: Vec<_> = (0..=last).map(|_| Vec::with_capacity(REQUESTS_PER_SLICE * 5 / 4)).collect();
        for (model, window) in called.into_iter().enumerate() {
            let add = |(second, input_tokens, output_tokens): (f64, u32, u32)| {
                let time = Duration::from_secs_f64(number as f64 * WINDOW_SECONDS + second);
                if span.contains(&time) {
                    let request = Request { at: time - span.start, model, input_tokens, output_tokens };
                    let slice = &mut slices[last.min((second * slices_per_second) as usize)];
                    slice.push(request);
                    // The slices are too many for the processor to see that each is written in order.
                    slice.spare_capacity_mut().get(2).into_iter().for_each(prefetch);
                }
            };
            match window {
                Some((Window::Rate(_, gaps), count)) => {
                    let seconds = gaps.fill_window(count, rng).into_iter();
                    seconds.map(|second| (second, input_tokens, output_tokens)).for_each(add);
                }
                Some((Window::Listed(listed), count)) => {
                    let (whole, rest) = (count - count % listed.len(), count % listed.len());
                    listed.iter().cycle().take(whole).chain(listed.choose_multiple(rng, rest)).copied().for_each(add);
                }
                None => {}
            }
        }
        slices
    }
}

impl Window {
    /// How many requests are kept of it.
    fn count(&self, divide_rates: f64, rng: &mut StdRng) -> usize {
        let all = match self {
            Self::Rate(rate, _) => (rate * WINDOW_SECONDS + rng.random_range(0.001..0.999)) as u64,
            Self::Listed(requests) => requests.len() as u64,
        };
        let times = divide_rates.recip();
        (all * times as u64 + Binomial::new(all, times.fract()).map_or(0, |some| some.sample(rng))) as usize
    }
}

impl Gaps {
    /// The seconds of `count` requests in a window.
    fn fill_window(self, count: usize, rng: &mut StdRng) -> Vec<f64> {
        let mut total = 0.0;
        let mut next = || {
            let gap = match self {
                Self::Gamma(gamma) => gamma.sample(rng),
                Self::Weibull(weibull) => weibull.sample(rng),
            };
            total += gap.clamp(f64::MIN_POSITIVE, 1e100);
            total
        };
        let sums: Vec<f64> = (0..count).map(|_| next()).collect();
        let whole = next();
        sums.into_iter().map(|sum| (sum / whole * WINDOW_SECONDS).min(WINDOW_SECONDS - 1e-6)).collect()
    }
}
