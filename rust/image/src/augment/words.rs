//! Vectors of signed 16-bit lanes, so that one kernel serves every instruction set.
//!
//! The compiler does not find the 16-bit multiplication in plain loops, which halves their speed.

use std::ops::{Add, Sub};

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use wide::{i16x8, u8x16};

/// The largest number of lanes.
pub const MAX_LANES: usize = 32;

/// Calls `$kernel::<W>` with the widest vector that `$simd` allows. The kernel and everything that
/// it calls must be `#[inline(always)]`.
macro_rules! with_words {
    ($simd:expr, $kernel:ident($($argument:expr),* $(,)?)) => {{
        use $crate::augment::words;
        match $simd {
            #[cfg(target_arch = "x86_64")]
            simd if simd.avx512() => simd.run_widest(
                #[inline(always)]
                || $kernel::<words::x86::Avx512>($($argument),*),
            ),
            #[cfg(target_arch = "x86_64")]
            simd if simd.avx2() => simd.run(
                #[inline(always)]
                || $kernel::<words::x86::Avx2>($($argument),*),
            ),
            _ => $kernel::<words::Portable>($($argument),*),
        }
    }};
}
pub(super) use with_words;

pub trait Words: Pod + Add<Output = Self> + Sub<Output = Self> {
    const LANES: usize = size_of::<Self>() / 2;
    /// A vector with a byte for each lane.
    type Bytes: Pod;

    fn splat(value: i16) -> Self;
    fn widen(bytes: Self::Bytes) -> Self;
    /// Clamps each lane to a byte.
    fn narrow(self) -> Self::Bytes;
    fn shift_left(self, bits: u32) -> Self;
    fn shift_right(self, bits: u32) -> Self;
    /// Multiplies by fractions of 32768, and rounds.
    fn scale(self, fractions: Self) -> Self;
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    fn abs(self) -> Self;
    fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self;

    #[inline(always)]
    fn load(from: &[i16], at: usize) -> Self {
        pod_read_unaligned(cast_slice(&from[at..at + Self::LANES]))
    }

    #[inline(always)]
    fn store(self, to: &mut [i16], at: usize) {
        cast_slice_mut(&mut to[at..at + Self::LANES]).copy_from_slice(bytes_of(&self));
    }

    /// Lanes beyond the end of `from` are 0.
    #[inline(always)]
    fn load_bytes(from: &[u8], at: usize) -> Self {
        #[cold]
        fn padded<T: Pod>(rest: &[u8]) -> T {
            let mut bytes = T::zeroed();
            bytemuck::bytes_of_mut(&mut bytes)[..rest.len()].copy_from_slice(rest);
            bytes
        }
        match from.get(at..at + Self::LANES) {
            Some(bytes) => Self::widen(pod_read_unaligned(bytes)),
            None => Self::widen(padded(&from[at..])),
        }
    }

    /// Lanes beyond the end of `to` are left out.
    #[inline(always)]
    fn store_bytes(self, to: &mut [u8], at: usize) {
        #[cold]
        fn store_first(bytes: impl Pod, rest: &mut [u8]) {
            rest.copy_from_slice(&bytes_of(&bytes)[..rest.len()]);
        }
        match to.get_mut(at..at + Self::LANES) {
            Some(to) => to.copy_from_slice(bytes_of(&self.narrow())),
            None => store_first(self.narrow(), &mut to[at..]),
        }
    }
}

pub type Portable = i16x8;

/// Defines inlined methods, one on each line.
macro_rules! methods {
    ($($name:ident($($parameters:tt)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            $body
        }
    )*};
}

impl Words for Portable {
    type Bytes = u64;

    methods! {
        splat(value: i16) -> Self = i16x8::splat(value);
        widen(bytes: u64) -> Self = i16x8::from_u8x16_low(bytemuck::cast([bytes, 0]));
        narrow(self) -> u64 =
            bytemuck::cast::<_, [u64; 2]>(u8x16::narrow_i16x8(self, self))[0];
        shift_left(self, bits: u32) -> Self = self << bits;
        shift_right(self, bits: u32) -> Self = self >> bits;
        scale(self, fractions: Self) -> Self = self.mul_scale_round(fractions);
        min(self, other: Self) -> Self = i16x8::min(self, other);
        max(self, other: Self) -> Self = i16x8::max(self, other);
        abs(self) -> Self = i16x8::abs(self);
        if_equal(self, other: Self, then: Self, otherwise: Self) -> Self =
            self.simd_eq(other).select(then, otherwise);
    }
}

/// Only `with_words` may name these types, because it checks that the processor can run them.
#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;
    use std::ops::{Add, Sub};

    use bytemuck::{Pod, Zeroable, cast};

    use super::Words;

    /// As `methods`, for bodies that call intrinsics.
    macro_rules! intrinsics {
        ($($name:ident($($parameters:tt)*) -> $result:ty = $body:expr;)*) => {$(
            #[inline(always)]
            fn $name($($parameters)*) -> $result {
                // SAFETY: `with_words` has checked for the vector's instruction set.
                cast(unsafe { $body })
            }
        )*};
    }

    macro_rules! vector {
        ($name:ident($inner:ty), $add:ident, $sub:ident) => {
            #[derive(Clone, Copy, Pod, Zeroable)]
            #[repr(transparent)]
            pub struct $name($inner);

            impl Add for $name {
                type Output = Self;
                intrinsics! { add(self, other: Self) -> Self = $add(self.0, other.0); }
            }

            impl Sub for $name {
                type Output = Self;
                intrinsics! { sub(self, other: Self) -> Self = $sub(self.0, other.0); }
            }
        };
    }

    vector!(Avx2(__m256i), _mm256_add_epi16, _mm256_sub_epi16);
    vector!(Avx512(__m512i), _mm512_add_epi16, _mm512_sub_epi16);

    impl Words for Avx2 {
        type Bytes = __m128i;

        intrinsics! {
            splat(value: i16) -> Self = _mm256_set1_epi16(value);
            widen(bytes: __m128i) -> Self = _mm256_cvtepu8_epi16(bytes);
            narrow(self) -> __m128i = _mm_packus_epi16(
                _mm256_castsi256_si128(self.0),
                _mm256_extracti128_si256::<1>(self.0),
            );
            shift_left(self, bits: u32) -> Self = _mm256_sll_epi16(self.0, cast([bits, 0, 0, 0]));
            shift_right(self, bits: u32) -> Self = _mm256_sra_epi16(self.0, cast([bits, 0, 0, 0]));
            scale(self, fractions: Self) -> Self = _mm256_mulhrs_epi16(self.0, fractions.0);
            min(self, other: Self) -> Self = _mm256_min_epi16(self.0, other.0);
            max(self, other: Self) -> Self = _mm256_max_epi16(self.0, other.0);
            abs(self) -> Self = _mm256_abs_epi16(self.0);
            if_equal(self, other: Self, then: Self, otherwise: Self) -> Self =
                _mm256_blendv_epi8(otherwise.0, then.0, _mm256_cmpeq_epi16(self.0, other.0));
        }
    }

    impl Words for Avx512 {
        type Bytes = __m256i;

        intrinsics! {
            splat(value: i16) -> Self = _mm512_set1_epi16(value);
            widen(bytes: __m256i) -> Self = _mm512_cvtepu8_epi16(bytes);
            narrow(self) -> __m256i =
                _mm512_cvtusepi16_epi8(_mm512_max_epi16(self.0, _mm512_setzero_si512()));
            shift_left(self, bits: u32) -> Self = _mm512_sll_epi16(self.0, cast([bits, 0, 0, 0]));
            shift_right(self, bits: u32) -> Self = _mm512_sra_epi16(self.0, cast([bits, 0, 0, 0]));
            scale(self, fractions: Self) -> Self = _mm512_mulhrs_epi16(self.0, fractions.0);
            min(self, other: Self) -> Self = _mm512_min_epi16(self.0, other.0);
            max(self, other: Self) -> Self = _mm512_max_epi16(self.0, other.0);
            abs(self) -> Self = _mm512_abs_epi16(self.0);
            if_equal(self, other: Self, then: Self, otherwise: Self) -> Self =
                _mm512_mask_mov_epi16(otherwise.0, _mm512_cmpeq_epi16_mask(self.0, other.0), then.0);
        }
    }
}
