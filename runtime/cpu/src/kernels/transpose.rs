//! Turns a panel's rows into its lines, which is most of the work of a load.

use super::LANES;

pub type Word = [u8; 4];

/// `rows` holds `LANES` rows, each with a word for each of `lines`.
pub fn transpose(rows: &[Word], lines: &mut [[Word; LANES]]) {
    let rows: [&[Word]; LANES] = std::array::from_fn(|row| &rows[row * lines.len()..][..lines.len()]);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE2.
    let done = unsafe { by_fours(&rows, lines) };
    #[cfg(not(target_arch = "x86_64"))]
    let done = 0;
    for (index, line) in lines.iter_mut().enumerate().skip(done) {
        *line = std::array::from_fn(|row| rows[row][index]);
    }
}

/// Returns how many lines it has written.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse2")]
fn by_fours(rows: &[&[Word]; LANES], lines: &mut [[Word; LANES]]) -> usize {
    use std::arch::x86_64::{__m128i, _mm_unpackhi_epi32, _mm_unpackhi_epi64, _mm_unpacklo_epi32, _mm_unpacklo_epi64};

    let (fours, _) = lines.as_chunks_mut::<4>();
    for (index, four) in fours.iter_mut().enumerate() {
        for (group, rows) in rows.as_chunks::<4>().0.iter().enumerate() {
            let [a, b, c, d]: [__m128i; 4] =
                std::array::from_fn(|row| bytemuck::cast(rows[row].as_chunks::<4>().0[index]));
            let halves = [
                (_mm_unpacklo_epi32(a, b), _mm_unpacklo_epi32(c, d)),
                (_mm_unpackhi_epi32(a, b), _mm_unpackhi_epi32(c, d)),
            ];
            for ([even, odd], (ab, cd)) in four.as_chunks_mut::<2>().0.iter_mut().zip(halves) {
                even.as_chunks_mut::<4>().0[group] = bytemuck::cast(_mm_unpacklo_epi64(ab, cd));
                odd.as_chunks_mut::<4>().0[group] = bytemuck::cast(_mm_unpackhi_epi64(ab, cd));
            }
        }
    }
    4 * fours.len()
}
