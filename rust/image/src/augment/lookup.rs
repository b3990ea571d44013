//! Maps bytes through a table of 256.

use crate::Simd;

pub fn look_up(simd: Simd, table: &[u8; 256], samples: &mut [u8]) {
    let rest = match simd {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `Simd` enables AVX-512 only after detecting it.
        _ if simd.avx512() => unsafe { x86::avx512(table, samples) },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `Simd` enables AVX2 only after detecting it.
        _ if simd.avx2() => unsafe { x86::avx2(table, samples) },
        _ => samples,
    };
    for sample in rest {
        *sample = table[usize::from(*sample)];
    }
}

/// Each function maps whole vectors, and returns the samples that are left.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    #[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
    pub fn avx512<'a>(table: &[u8; 256], samples: &'a mut [u8]) -> &'a mut [u8] {
        let quarters: [__m512i; 4] = cast(*table);
        let (vectors, rest) = samples.as_chunks_mut::<64>();
        for vector in vectors {
            let levels = cast(*vector);
            let low = _mm512_permutex2var_epi8(quarters[0], levels, quarters[1]);
            let high = _mm512_permutex2var_epi8(quarters[2], levels, quarters[3]);
            *vector = cast(_mm512_mask_blend_epi8(
                _mm512_movepi8_mask(levels),
                low,
                high,
            ));
        }
        rest
    }

    /// A shuffle looks up 16 entries, and gives 0 for a negative index. Subtracting 16 before each
    /// shuffle therefore selects every row of the table up to the level's own. Each row is stored
    /// as its XOR with the row before, so that the earlier ones cancel out.
    #[target_feature(enable = "avx2")]
    pub fn avx2<'a>(table: &[u8; 256], samples: &'a mut [u8]) -> &'a mut [u8] {
        let rows: [__m128i; 16] = cast(*table);
        let rows: [__m256i; 16] = std::array::from_fn(|row| {
            _mm256_broadcastsi128_si256(match row % 8 {
                0 => rows[row],
                _ => _mm_xor_si128(rows[row], rows[row - 1]),
            })
        });
        let (vectors, rest) = samples.as_chunks_mut::<32>();
        for vector in vectors {
            let levels = cast(*vector);
            let mut index = _mm256_and_si256(levels, _mm256_set1_epi8(127));
            let [mut low, mut high] = [_mm256_setzero_si256(); 2];
            for row in 0..8 {
                low = _mm256_xor_si256(low, _mm256_shuffle_epi8(rows[row], index));
                high = _mm256_xor_si256(high, _mm256_shuffle_epi8(rows[row + 8], index));
                index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
            }
            *vector = cast(_mm256_blendv_epi8(low, high, levels));
        }
        rest
    }
}
