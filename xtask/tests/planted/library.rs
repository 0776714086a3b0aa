//! A miniature of eaves that passes the audit, until `--cfg` plants an offence in it.

use std::hint::black_box;
use std::sync::atomic::AtomicU8;

macro_rules! checks {
    ($($name:ident refuses $value:literal),*) => {$(
        #[inline(never)]
        pub fn $name(value: f64) -> Option<crate::base::error::Error> {
            (value == $value).then(|| crate::base::error::Error::new(value))
        }
    )*};
}

mod base {
    pub mod error {
        pub struct Error(pub String);

        impl Error {
            #[inline(never)]
            pub fn new(value: f64) -> Self {
                Self(format!("{value} is refused"))
            }
        }

        #[cold]
        #[inline(never)]
        pub fn fault() -> ! {
            panic!()
        }
    }

    pub mod overlap {
        checks!(check_apart refuses 2.0);
    }
}

mod spec {
    pub mod results {
        checks!(check_like refuses 1.0);
    }

    pub mod variant {
        checks!(check refuses 3.0, check_positive refuses 4.0);

        #[cfg_attr(inlined_check, inline(always))]
        #[cfg_attr(not(inlined_check), inline(never))]
        pub fn check_scales(scale: impl Into<f64>) -> Option<crate::base::error::Error> {
            let (scale, enabled) = (scale.into(), cfg!(debug_assertions) || !cfg!(debug_only_check));
            (enabled && scale <= 0.0).then(|| crate::base::error::Error::new(scale))
        }
    }
}

mod kernel {
    #[inline(never)]
    pub fn prefill(scale: f64) -> Option<crate::base::error::Error> {
        (cfg!(check_in_kernel) && scale.is_nan()).then(|| crate::base::error::Error::new(scale))
    }
}

mod isa {
    pub mod compiled {
        macro_rules! backends {
            ($($name:ident = $index:literal),*) => {$(
                pub mod $name {
                    #[inline(never)]
                    pub fn scores(x: &[f32]) -> f32 {
                        let value = if cfg!(panics) { x[$index] } else { *x.get($index).unwrap_or_else(|| crate::base::error::fault()) };
                        if cfg!(allocates) {
                            std::hint::black_box(x.to_vec());
                        }
                        if cfg!(tail_calls_libm) { value.exp() } else { value }
                    }
                }
            )*};
        }
        backends!(avx512 = 1, avx2 = 2, neon = 3, portable = 4);
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn entry(x: f64) {
    use base::overlap::check_apart;
    use isa::compiled::{avx2, avx512, neon, portable};
    use spec::results::check_like;
    use spec::variant::{check, check_positive, check_scales};
    black_box([
        check(x),
        check_positive(x),
        check_scales(x),
        check_like(x),
        check_apart(x),
        kernel::prefill(x),
    ]);
    black_box([avx512::scores, avx2::scores, neon::scores]);
    if !cfg!(no_portable) {
        black_box(portable::scores as fn(&[f32]) -> f32);
    }
    if cfg!(generic_check) {
        black_box(check_scales(x as f32));
    }
    if cfg!(large) {
        static TABLE: [u8; 2 << 20] = [1; _];
        black_box(&TABLE);
    }
    if cfg!(writable_table) {
        static TABLE: [AtomicU8; 1025] = [const { AtomicU8::new(1) }; _];
        black_box(&TABLE);
    }
    if cfg!(many_writable_tables) {
        macro_rules! tables {
            ($($name:ident)*) => {$(
                static $name: [AtomicU8; 1024] = [const { AtomicU8::new(0) }; _];
                black_box(&$name);
            )*};
        }
        tables!(A B C D E F G H I J K L M N O P);
    }
    if cfg!(pointer_table) {
        static TABLE: [&u8; 6 << 10] = [&1; _];
        black_box(&TABLE);
    }
}

#[cfg(rounds_on_load)]
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    unsafe extern "C" {
        safe fn fesetround(mode: i32) -> i32;
    }
    extern "C" fn round_toward_zero() {
        fesetround(if cfg!(target_arch = "x86_64") { 0xc00 } else { 0xc0_0000 });
    }
    round_toward_zero
};
