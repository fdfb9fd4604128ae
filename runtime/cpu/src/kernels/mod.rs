//! Kernel sets. Each kernel is written once over [`simd::Simd`], and compiled here once for each
//! instruction set, so that one binary is fast on whichever CPU it meets.

mod attention;
mod bf16;
mod ceilings;
mod duos;
mod gated;
mod gemm;
mod int16;
mod int8;
mod narrow;
mod projection;
mod rows;
mod simd;
mod stretches;
mod transpose;
mod winograd;

use std::str::FromStr;

pub(crate) use attention::{Asker, AttentionTask, BLOCKS_AHEAD, KvFormat, Layout};
use attention::{floats, integers, pairs};
pub(crate) use ceilings::read;
use duos::Duos;
pub(crate) use int8::{GROUP_PAIRS, quantize};
use int16::Int16;
pub(crate) use int16::SPAN;
pub(crate) use projection::Projection;
use rouse_backend::Format;
use rows::Branch;
pub(crate) use simd::{LANES, prefetch, prefetch_to_write};
pub(crate) use transpose::{Word, transpose};
pub(crate) use winograd::{BOUNDED_ROWS, join, split};
use winograd::{Split, Winograd};

use crate::matrix::Matrix;
use crate::threads::Threads;

/// One set's entry points. Calling any of them needs the set's CPU features.
struct Table {
    name: &'static str,
    is_supported: fn() -> bool,
    /// Whether `auto` takes it, where it is supported.
    is_suited: fn() -> bool,
    rounds_inputs: bool,
    usual_format: Format,
    logits_format: Format,
    bf16: gemm::Products,
    int16: gemm::Products,
    /// In a set that has Winograd's kernel.
    split: Option<SplitProducts>,
    int8: gemm::Products,
    attend: unsafe fn(AttentionTask),
    layout: Layout,
    narrow_kv: unsafe fn(&mut [f32], usize, &mut [u16]),
    add_scaled: unsafe fn(&mut [f32], &[f32], f32),
    norm: unsafe fn(&mut [f32], &[f32], f32),
    add_norm: unsafe fn(&mut [f32], Branch<'_>, &[f32], f32, &mut [f32]),
    rotate: unsafe fn(&mut [f32], &[f32]),
    gate: unsafe fn(&[f32], &mut [f32]),
    gate_limited: unsafe fn(&[f32], f32, &mut [f32]),
    widen: unsafe fn(Format, &[u8], &mut [u32]),
    fix_weights: unsafe fn(&[[u8; 2]], &mut [i16]) -> f32,
    centre: unsafe fn(&mut [f32]),
    gelu: unsafe fn(&mut [f32]),
    max: unsafe fn(&[f32]) -> f32,
    exponentiate: unsafe fn(&mut [f32], f32, f32) -> f32,
    churn: unsafe fn(Format, usize) -> usize,
}

struct SplitProducts {
    whole: gemm::Products,
    bounds: gemm::Products,
}

macro_rules! table {
    ($name:literal, $simd:ty, $int16:ident, $attention:ident $(, $feature:tt)*) => {{
        macro_rules! entry {
            ($kernel:expr, $signature:tt) => { table!(@entry $kernel, $signature $(, $feature)*) };
        }
        macro_rules! products {
            ($arithmetic:ty) => {
                gemm::Products {
                    tile_rows: <$arithmetic as gemm::Arithmetic>::TILE_ROWS,
                    height: <$arithmetic as gemm::Arithmetic>::height,
                    group: <$arithmetic as gemm::Arithmetic>::group,
                    input_words: <$arithmetic as gemm::Arithmetic>::input_words,
                    pack: entry!(gemm::pack::<$arithmetic>, [(rows: &[&[f32]], out: &mut [u32]) -> ()]),
                    multiply: entry!(<$arithmetic as gemm::Arithmetic>::multiply, [(task: &gemm::Task) -> ()]),
                }
            };
        }
        Table {
            name: $name,
            is_supported: || true $(&& std::arch::is_x86_feature_detected!($feature))*,
            is_suited: || true,
            rounds_inputs: <$simd as simd::Simd>::BF16_INPUT,
            usual_format: Format::Bf16,
            logits_format: Format::Bf16,
            bf16: products!(bf16::Bf16<$simd>),
            int16: products!($int16<$simd>),
            split: table!(@split $int16 SplitProducts { whole: products!(Split<$simd, false>), bounds: products!(Split<$simd, true>) }),
            int8: products!(int8::Int8<$simd>),
            attend: entry!($attention::attend::<$simd>, [(task: AttentionTask) -> ()]),
            layout: $attention::LAYOUT,
            narrow_kv: entry!($attention::narrow_kv::<$simd>, [(values: &mut [f32], head_dim: usize, out: &mut [u16]) -> ()]),
            add_scaled: entry!(rows::add_scaled, [(sum: &mut [f32], values: &[f32], scale: f32) -> ()]),
            norm: entry!(rows::norm, [(values: &mut [f32], weight: &[f32], epsilon: f32) -> ()]),
            add_norm: entry!(rows::add_norm, [(residual: &mut [f32], branch: Branch<'_>, weight: &[f32], epsilon: f32, out: &mut [f32]) -> ()]),
            rotate: entry!(rows::rotate, [(head: &mut [f32], rotation: &[f32]) -> ()]),
            gate: entry!(rows::gate::<$simd>, [(gate_up: &[f32], out: &mut [f32]) -> ()]),
            gate_limited: entry!(rows::gate_limited::<$simd>, [(gate_up: &[f32], limit: f32, out: &mut [f32]) -> ()]),
            widen: entry!(narrow::widen, [(format: Format, panel: &[u8], out: &mut [u32]) -> ()]),
            fix_weights: entry!(int16::fix_weights::<$simd>, [(given: &[[u8; 2]], out: &mut [i16]) -> f32]),
            centre: entry!(rows::centre, [(values: &mut [f32]) -> ()]),
            gelu: entry!(rows::gelu::<$simd>, [(values: &mut [f32]) -> ()]),
            max: entry!(rows::max, [(values: &[f32]) -> f32]),
            exponentiate: entry!(rows::exponentiate::<$simd>, [(values: &mut [f32], max: f32, scale: f32) -> f32]),
            churn: entry!(ceilings::churn::<$simd>, [(format: Format, rounds: usize) -> usize]),
        }
    }};
    (@split Winograd $products:expr) => { Some($products) };
    (@split $other:ident $products:expr) => { None };
    (@entry $kernel:expr, [($($argument:ident: $type:ty),*) -> $result:ty] $(, $feature:tt)*) => {{
        $(#[target_feature(enable = $feature)])*
        #[allow(unsafe_op_in_unsafe_fn)]
        unsafe fn compiled($($argument: $type),*) -> $result {
            $kernel($($argument),*)
        }
        compiled
    }};
}

const PORTABLE: Table = table!("portable", simd::Portable<false>, Int16, floats);
#[cfg(target_arch = "x86_64")]
const AVX2: Table = table!("avx2", simd::Avx2, Int16, floats, "avx2", "fma", "f16c");
#[cfg(target_arch = "x86_64")]
macro_rules! with_avx512_bf16 {
    ($($start:tt)*) => { table!($($start)*, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "avx512bf16") };
}
#[cfg(target_arch = "x86_64")]
const AVX512_BF16: Table = with_avx512_bf16!("avx512-bf16", simd::Avx512<true>, Winograd, pairs);

/// Whether it is AMD's Zen 5 or later, which adds two whole vectors while it multiplies two. Intel's do one or the other.
#[cfg(target_arch = "x86_64")]
fn has_spare_adders() -> bool {
    const ZEN_5: u32 = 0x1a;
    let (maker, signature) = (std::arch::x86_64::__cpuid(0), std::arch::x86_64::__cpuid(1).eax);
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    [maker.ebx, maker.edx, maker.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD" && family >= ZEN_5
}

/// Fastest first.
static TABLES: &[Table] = &[
    #[cfg(target_arch = "x86_64")]
    Table {
        name: "avx512-int16",
        is_suited: has_spare_adders,
        usual_format: Format::Int16,
        logits_format: Format::SplitInt16,
        attend: with_avx512_bf16!(@entry pairs::attend_in_trios::<simd::Avx512<true>>, [(task: AttentionTask) -> ()]),
        ..AVX512_BF16
    },
    #[cfg(target_arch = "x86_64")]
    AVX512_BF16,
    #[cfg(target_arch = "x86_64")]
    Table {
        usual_format: Format::Int16,
        logits_format: Format::SplitInt16,
        ..table!("avx512-vnni", simd::Avx512<false, true>, Winograd, integers, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
    },
    #[cfg(target_arch = "x86_64")]
    table!("avx512", simd::Avx512<false>, Int16, floats, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    #[cfg(target_arch = "x86_64")]
    Table {
        usual_format: Format::Int16,
        logits_format: Format::Int16,
        bf16: AVX2.bf16,
        int8: AVX2.int8,
        ..table!("avx2-int16", simd::Avx2, Duos, integers, "avx2", "fma", "f16c")
    },
    #[cfg(target_arch = "x86_64")]
    AVX2,
    PORTABLE,
    #[cfg(feature = "emulated")]
    Table {
        bf16: PORTABLE.bf16,
        int8: PORTABLE.int8,
        ..table!("emulated-vnni", simd::Portable<false, true>, Winograd, integers)
    },
    #[cfg(feature = "emulated")]
    Table {
        attend: pairs::attend_in_trios::<simd::Portable<true>>,
        ..table!("emulated-bf16", simd::Portable<true>, Winograd, pairs)
    },
];

/// A kernel set that this CPU can run. There is no way to get any other.
#[derive(Clone, Copy)]
pub struct Kernels(&'static Table);

impl Kernels {
    /// Every set that this CPU can run, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        TABLES.iter().filter(|table| (table.is_supported)()).map(Self)
    }

    pub fn name(self) -> &'static str {
        self.0.name
    }

    /// Whether projections round their input to BF16, as attention then does its values.
    pub fn rounds_inputs(self) -> bool {
        self.0.rounds_inputs
    }

    pub(crate) fn usual_format(self) -> Format {
        self.0.usual_format
    }

    pub(crate) fn logits_format(self) -> Format {
        self.0.logits_format
    }

    pub(crate) fn layout(self) -> Layout {
        self.0.layout
    }

    /// This set, or if its attention or its BF16 projections round their inputs, the next whose do not.
    pub(crate) fn unrounded(self) -> Self {
        let is_unrounded = |it: &Self| it.layout().format == KvFormat::F16;
        Self::available().skip_while(|it| it.name() != self.name()).find(is_unrounded).unwrap_or(Self(&PORTABLE))
    }

    fn split(self) -> &'static SplitProducts {
        self.0.split.as_ref().expect("only a set that has the format chooses it")
    }

    pub(crate) fn projection<'a>(self, threads: &'a Threads, matrix: &'a Matrix) -> Projection<'a> {
        let products = match matrix.shape().format {
            Format::Int16 => &self.0.int16,
            Format::SplitInt16 => &self.split().whole,
            Format::Int8 => &self.0.int8,
            Format::Bf16 | Format::Fp8 | Format::Mxfp4 => &self.0.bf16,
        };
        Projection { kernels: self, products, threads, matrix }
    }
}

macro_rules! safe_entries {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        impl Kernels {$(
            pub(crate) fn $name(self, $($argument: $type),*) $(-> $result)? {
                // SAFETY: a `Kernels` is made only for a set whose features were detected, and these
                // kernels check their own bounds.
                unsafe { (self.0.$name)($($argument),*) }
            }
        )*}
    };
}

safe_entries! {
    attend(task: AttentionTask);
    narrow_kv(values: &mut [f32], head_dim: usize, out: &mut [u16]);
    add_scaled(sum: &mut [f32], values: &[f32], scale: f32);
    norm(values: &mut [f32], weight: &[f32], epsilon: f32);
    add_norm(residual: &mut [f32], branch: Branch<'_>, weight: &[f32], epsilon: f32, out: &mut [f32]);
    rotate(head: &mut [f32], rotation: &[f32]);
    gate(gate_up: &[f32], out: &mut [f32]);
    gate_limited(gate_up: &[f32], limit: f32, out: &mut [f32]);
    widen(format: Format, panel: &[u8], out: &mut [u32]);
    fix_weights(given: &[[u8; 2]], out: &mut [i16]) -> f32;
    centre(values: &mut [f32]);
    gelu(values: &mut [f32]);
    max(values: &[f32]) -> f32;
    exponentiate(values: &mut [f32], max: f32, scale: f32) -> f32;
    churn(format: Format, rounds: usize) -> usize;
}

impl FromStr for Kernels {
    type Err = String;

    /// A set's name, or `auto` for the fastest.
    fn from_str(name: &str) -> Result<Self, String> {
        let is_meant = |it: &Self| if name == "auto" { (it.0.is_suited)() } else { it.name() == name };
        Self::available().find(is_meant).ok_or_else(|| {
            let names: Vec<_> = Self::available().map(Self::name).collect();
            format!("this CPU cannot run `{name}` kernels; choose auto or one of {}", names.join(", "))
        })
    }
}
