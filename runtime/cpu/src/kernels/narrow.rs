//! Widens panels of FP8 and MXFP4 to BF16, a few at a time, just before they are multiplied.

use rouse_backend::Format;

use super::simd::LANES;

/// A small float of `WIDTH` bits, of which `FRACTION` are its fraction, times a scale.
#[inline(always)]
fn to_bf16<const WIDTH: u32, const FRACTION: u32>(code: u32, scale: f32) -> u32 {
    let (bias, size) = ((1 << (WIDTH - FRACTION - 2)) - 1, code & ((1 << (WIDTH - 1)) - 1));
    let normal = f32::from_bits((size << (23 - FRACTION)) + ((127 - bias) << 23));
    // Not by way of a subnormal F32, which some processors multiply a hundred times more slowly.
    let small = size as i32 as f32 * f32::from_bits((128 - bias - FRACTION) << 23);
    let value = if size >> FRACTION == 0 { small } else { normal };
    let bits = (value * scale).to_bits() ^ (code >> (WIDTH - 1) << 31);
    bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000
}

/// One panel.
#[inline(always)]
pub fn widen(format: Format, panel: &[u8], out: &mut [u32]) {
    let groups = panel.chunks(LANES * format.row_bytes(format.group()));
    for (group, out) in groups.zip(out.as_chunks_mut::<LANES>().0.chunks_mut(format.group() / 2)) {
        let (scales, lines) = group.split_at(LANES * format.scale_bytes());
        if format == Format::Fp8 {
            let scales: [f32; LANES] = std::array::from_fn(|row| f32::from_le_bytes(scales.as_chunks().0[row]));
            for (line, out) in lines.as_chunks::<2>().0.as_chunks::<LANES>().0.iter().zip(out) {
                for ((out, pair), scale) in out.iter_mut().zip(line).zip(scales) {
                    let pair = u32::from(u16::from_le_bytes(*pair));
                    *out = to_bf16::<8, 3>(pair & 0xff, scale) >> 16 | to_bf16::<8, 3>(pair >> 8, scale);
                }
            }
        } else {
            let scales: [f32; LANES] = std::array::from_fn(|row| f32::from_bits(u32::from(scales[row]) << 23));
            for (line, out) in lines.as_chunks::<LANES>().0.iter().zip(out) {
                for ((out, pair), scale) in out.iter_mut().zip(line.map(u32::from)).zip(scales) {
                    *out = to_bf16::<4, 1>(pair & 0xf, scale) >> 16 | to_bf16::<4, 1>(pair >> 4, scale);
                }
            }
        }
    }
}
