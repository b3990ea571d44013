//! Run-time selection of the instruction set. All instruction sets give identical output.

/// The instructions that the kernels may use. A set is enabled only on a processor that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simd {
    avx2: bool,
    avx512: bool,
}

impl Simd {
    pub const PORTABLE: Self = Self {
        avx2: false,
        avx512: false,
    };

    /// Returns the best instruction set that this processor supports.
    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("movbe")
            && is_x86_feature_detected!("popcnt")
            && is_x86_feature_detected!("lzcnt")
        {
            // Requiring VBMI leaves out the early processors, whose clocks AVX-512 slows down.
            let avx512 = is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
                && is_x86_feature_detected!("avx512vl")
                && is_x86_feature_detected!("avx512vbmi")
                && is_x86_feature_detected!("avx512vnni");
            return Self { avx2: true, avx512 };
        }
        Self::PORTABLE
    }

    /// Returns the same instruction set, up to AVX2.
    pub fn without_avx512(self) -> Self {
        Self {
            avx512: false,
            ..self
        }
    }

    /// Whether AVX-512 with BW, DQ, VL, VBMI and VNNI may be used.
    pub fn avx512(self) -> bool {
        self.avx512
    }

    /// Whether AVX2, BMI1, BMI2, MOVBE, POPCNT and LZCNT may be used.
    pub fn avx2(self) -> bool {
        self.avx2
    }

    /// Runs portable code, using a copy compiled for AVX2 if that is enabled. Only inlined code is
    /// compiled this way, so `work` and everything that it calls should be `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            #[target_feature(enable = "avx2,bmi1,bmi2,movbe,popcnt,lzcnt")]
            #[inline(never)]
            fn wide<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: `avx2` is set only by `detect`, which found these features.
            return unsafe { wide(work) };
        }
        work()
    }

    /// As [`Self::run`], with a third copy for AVX-512. It suits long loops without branches.
    #[inline(always)]
    pub(crate) fn run_widest<T>(self, work: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        if self.avx512 {
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni")]
            #[inline(never)]
            fn widest<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: `avx512` is set only by `detect`, which found these features.
            return unsafe { widest(work) };
        }
        self.run(work)
    }
}

/// Calls `avx2::NAME` where `$simd` allows it, and `portable::NAME` elsewhere.
macro_rules! dispatch {
    ($simd:expr, $name:ident($($argument:expr),* $(,)?)) => {
        match $simd.avx2() {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `Simd` enables AVX2 only after detecting it.
            true => unsafe { avx2::$name($($argument),*) },
            _ => portable::$name($($argument),*),
        }
    };
}
pub(crate) use dispatch;

/// Safe loads and stores between slices and vectors. Each compiles to one unaligned instruction.
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86 {
    use std::arch::x86_64::{__m128i, __m256i};

    use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};

    #[inline(always)]
    pub fn load<T: Pod>(from: &[T], at: usize) -> __m256i {
        pod_read_unaligned(cast_slice(&from[at..at + 32 / size_of::<T>()]))
    }

    #[inline(always)]
    pub fn load_half<T: Pod>(from: &[T], at: usize) -> __m128i {
        pod_read_unaligned(cast_slice(&from[at..at + 16 / size_of::<T>()]))
    }

    #[inline(always)]
    pub fn store<T: Pod, V: Pod>(to: &mut [T], at: usize, vector: V) {
        cast_slice_mut(&mut to[at..at + size_of::<V>() / size_of::<T>()])
            .copy_from_slice(bytes_of(&vector));
    }
}

/// Returns the first `length` items of a reused buffer, growing it if needed. It is not cleared.
pub(crate) fn scratch<T: Copy + Default>(buffer: &mut Vec<T>, length: usize) -> &mut [T] {
    if buffer.len() < length {
        buffer.resize(length, T::default());
    }
    &mut buffer[..length]
}
