//! Weights, packed once into the order in which every kernel set reads them.
//!
//! A panel holds 16 rows. Within it, each pair of columns is one cache line: 16 words, each with a
//! row's two BF16 values. That is the operand of the BF16 dot product as it stands, and a shift or
//! a mask turns it into F32.
//!
//! In Int8 a pair of columns is half a line, and a line of the rows' F32 scales precedes each group of them. FP8 lies
//! in the same way, and so do Int16, with a line for a pair, and MXFP4, with a byte for a pair and for a scale. Split Int16 has the upper bytes
//! of each 256 columns, as Int8 would, and then their lower ones.

use bytemuck::Pod;
use rouse_backend::{Allocation, Bytes, DeviceError, Format, MatrixShape, Quantization, Result};

use crate::Cpu;
use crate::kernels::{GROUP_PAIRS, Kernels, LANES, SPAN, Word, join, quantize, split, transpose};
use crate::pages::resident_bytes;

/// It computes on the host's copy, wherever that lies.
pub struct Matrix {
    packed: Bytes,
    shape: MatrixShape,
}

/// The bytes of a group's scales, and of all of a whole group of Int8.
const SCALES_BYTES: usize = 4 * LANES;
const GROUP_BYTES: usize = SCALES_BYTES + GROUP_PAIRS * 2 * LANES;

pub fn pack(shape: MatrixShape, panel: &mut [u8], first_row: usize, rows: &[u8]) {
    let numbered = (first_row..).zip(rows.chunks(shape.format.given_bytes(shape.columns)));
    match shape.format {
        Format::Bf16 => pack_bf16(panel, first_row, rows),
        Format::Int16 | Format::SplitInt16 => pack_int16(shape, panel, first_row, rows),
        Format::Int8 => numbered.for_each(|(row, values)| pack_int8(panel, row, values)),
        Format::Fp8 => numbered.for_each(|(row, given)| pack_narrow::<2>(shape, panel, row, given)),
        Format::Mxfp4 => numbered.for_each(|(row, given)| pack_narrow::<1>(shape, panel, row, given)),
    }
}

fn pack_narrow<const PAIR_BYTES: usize>(
    MatrixShape { format, columns, .. }: MatrixShape,
    panel: &mut [u8],
    row: usize,
    given: &[u8],
) {
    let (values, scales) = given.split_at(format.value_bytes(columns));
    let own = values.chunks(format.value_bytes(format.group())).zip(scales.chunks(format.scale_bytes()));
    for (group, (values, scale)) in panel.chunks_mut(LANES * format.row_bytes(format.group())).zip(own) {
        let (scales, lines) = group.split_at_mut(LANES * scale.len());
        scales[row * scale.len()..][..scale.len()].copy_from_slice(scale);
        let lines: &mut [[[u8; PAIR_BYTES]; LANES]] = lines.as_chunks_mut().0.as_chunks_mut().0;
        lines.iter_mut().zip(values.as_chunks().0).for_each(|(line, pair)| line[row] = *pair);
    }
}

fn pack_int8(panel: &mut [u8], row: usize, values: &[u8]) {
    let (mut widened, mut rounded) = ([0.0; Quantization::GROUP], [0; Quantization::GROUP]);
    for (group, values) in panel.chunks_mut(GROUP_BYTES).zip(values.chunks(2 * Quantization::GROUP)) {
        let widen = |bytes: &[u8; 2]| f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
        widened.iter_mut().zip(values.as_chunks().0).for_each(|(to, from)| *to = widen(from));
        let scale = quantize(&widened[..values.len() / 2], i8::MAX.into(), &mut rounded);
        let (scales, lines) = group.split_at_mut(SCALES_BYTES);
        scales.as_chunks_mut().0[row] = scale.to_le_bytes();
        let lines: &mut [[[u8; 2]; LANES]] = lines.as_chunks_mut().0.as_chunks_mut().0;
        lines.iter_mut().zip(rounded.as_chunks().0).for_each(|(line, pair)| line[row] = pair.map(|value| value as u8));
    }
}

fn pack_int16(MatrixShape { format, columns, .. }: MatrixShape, panel: &mut [u8], first_row: usize, rows: &[u8]) {
    const GROUP: usize = Format::Int16.group();
    let kernels = Kernels::available().next().expect("the portable set is one");
    let (rows, mut fixed) = (rows.as_chunks::<2>().0.chunks(columns), [0; LANES * GROUP]);
    for (group, start) in panel.chunks_mut(LANES * format.row_bytes(GROUP)).zip((0..columns).step_by(GROUP)) {
        let ((scales, lines), own) = (group.split_at_mut(SCALES_BYTES), start..columns.min(start + GROUP));
        let width = format.value_bytes(own.len()) / 2;
        let fixed = &mut fixed[..rows.len() * width];
        let scales = &mut scales.as_chunks_mut().0[first_row..];
        for ((row, fixed), scale) in rows.clone().zip(fixed.chunks_mut(width)).zip(scales) {
            *scale = kernels.fix_weights(&row[own.clone()], fixed).to_le_bytes();
        }
        if format == Format::SplitInt16 {
            pack_split(lines, first_row, fixed);
        } else {
            pack_bf16(lines, first_row, bytemuck::cast_slice(fixed));
        }
    }
}

fn pack_split(group: &mut [u8], first_row: usize, rows: &[i16]) {
    let (mut whole, width) = ([0; LANES * Format::Int16.group()], group.len() / (2 * LANES));
    let (whole, own) = (&mut whole[..LANES * width], 2 * first_row..2 * (first_row + rows.len() / width));
    pack_bf16(bytemuck::cast_slice_mut(whole), first_row, bytemuck::cast_slice(rows));
    for (span, whole) in bytemuck::cast_slice_mut(group).chunks_mut(2 * LANES * SPAN).zip(whole.chunks(LANES * SPAN)) {
        let (upper, lower) = span.split_at_mut(whole.len());
        let all = upper.iter_mut().zip(lower).zip(whole);
        let write = |((upper, lower), weight): ((&mut i8, &mut i8), &i16)| [*upper, *lower] = split(*weight);
        if own.len() == 2 * LANES {
            all.for_each(write);
        } else {
            all.enumerate().filter(|(index, _)| own.contains(&(index % (2 * LANES)))).for_each(|(_, it)| write(it));
        }
    }
}

fn pack_bf16(panel: &mut [u8], first_row: usize, rows: &[u8]) {
    let lines: &mut [[Word; LANES]] = panel.as_chunks_mut().0.as_chunks_mut().0;
    let (words, pairs) = (rows.as_chunks().0, lines.len());
    if words.len() == LANES * pairs {
        transpose(words, lines);
    } else {
        for (row, words) in (first_row..LANES).zip(words.chunks_exact(pairs)) {
            lines.iter_mut().zip(words).for_each(|(line, word)| line[row] = *word);
        }
    }
}

impl Allocation for Matrix {
    fn measured_bytes(&self) -> u64 {
        resident_bytes(&self.packed)
    }
}

impl Matrix {
    pub(crate) fn new(packed: Bytes, shape @ MatrixShape { columns, .. }: MatrixShape) -> Result<Self> {
        if !columns.is_multiple_of(2) {
            return Err(DeviceError(format!(
                "the CPU back end needs layers of even width, and this model has one of {columns}"
            )));
        }
        // The kernels rely on it.
        assert_eq!(packed.len(), shape.packed_bytes::<Cpu>());
        Ok(Self { packed, shape })
    }

    pub(crate) fn shape(&self) -> MatrixShape {
        self.shape
    }

    /// From this panel to the end.
    pub(crate) fn panels(&self, first: usize) -> &[u32] {
        bytemuck::cast_slice(&self.packed[first * self.shape.panel_bytes::<Cpu>()..])
    }

    pub(crate) fn panel(&self, index: usize) -> &[u8] {
        &self.packed[index * self.shape.panel_bytes::<Cpu>()..][..self.shape.panel_bytes::<Cpu>()]
    }

    pub(crate) fn read_row(&self, row: usize, scale: f32, out: &mut [f32]) {
        assert!(row < self.shape.rows && !self.shape.format.is_narrow());
        let panel = bytemuck::cast_slice::<_, u32>(self.panel(row / LANES));
        let (row, pairs) = (row % LANES, out.as_chunks_mut().0);
        let format = self.shape.format;
        if format == Format::Bf16 {
            for (pair, word) in pairs.iter_mut().zip(panel[row..].iter().step_by(LANES)) {
                *pair = [f32::from_bits(word << 16) * scale, f32::from_bits(word & 0xffff_0000) * scale];
            }
            return;
        }
        let read = match format {
            Format::Int16 => read_integers::<i16>,
            Format::SplitInt16 => read_split,
            _ => read_integers::<i8>,
        };
        let groups = panel.chunks(LANES * format.row_bytes(format.group()) / 4);
        pairs.chunks_mut(format.group() / 2).zip(groups).for_each(|(pairs, group)| read(group, row, scale, pairs));
    }
}

fn read_integers<T: Pod + Into<f32>>(group: &[u32], row: usize, scale: f32, pairs: &mut [[f32; 2]]) {
    let (scale, lines) = (scale * f32::from_bits(group[row]), bytemuck::cast_slice::<_, T>(&group[LANES..]));
    for (pair, values) in pairs.iter_mut().zip(lines.as_chunks::<2>().0[row..].iter().step_by(LANES)) {
        *pair = values.map(|value| value.into() * scale);
    }
}

fn read_split(group: &[u32], row: usize, scale: f32, pairs: &mut [[f32; 2]]) {
    let (scale, bytes) = (scale * f32::from_bits(group[row]), bytemuck::cast_slice::<_, i8>(&group[LANES..]));
    for (pairs, span) in pairs.chunks_mut(SPAN / 2).zip(bytes.as_chunks::<2>().0.chunks(LANES * SPAN)) {
        let (upper, lower) = span.split_at(span.len() / 2);
        for (pair, (upper, lower)) in pairs.iter_mut().zip(upper.iter().zip(lower).skip(row).step_by(LANES)) {
            *pair = [0, 1].map(|half| f32::from(join(upper[half], lower[half])) * scale);
        }
    }
}
