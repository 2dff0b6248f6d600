//! Element types.

use std::fmt;

use half::{bf16, f16};

macro_rules! dtypes {
    ($($variant:ident $name:literal $code:literal $bits:literal,)+) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)+
        }

        impl DType {
            /// Every dtype, in the order of the variants.
            pub const ALL: &[DType] = &[$(DType::$variant,)+];

            /// The name that numpy and TensorFlow use.
            pub fn name(self) -> &'static str {
                match self { $(DType::$variant => $name,)+ }
            }

            /// TensorFlow's `DataType` number. Those from 90 on are Hilt's own, for types that TensorFlow lacks.
            pub fn code(self) -> i32 {
                match self { $(DType::$variant => $code,)+ }
            }

            /// Bytes per element in memory. Strings and resources are references, counted as a pointer.
            #[inline]
            pub fn size(self) -> usize {
                match self { $(DType::$variant => usize::div_ceil($bits, 8),)+ }
            }

            /// Bits per element. Fewer than 8 are the low ones of a byte, as `ml_dtypes` holds them.
            pub fn bits(self) -> usize {
                match self { $(DType::$variant => $bits,)+ }
            }
        }
    };
}

dtypes! {
    Bool "bool" 10 8,
    I8 "int8" 6 8,
    I16 "int16" 5 16,
    I32 "int32" 3 32,
    I64 "int64" 9 64,
    U8 "uint8" 4 8,
    U16 "uint16" 17 16,
    U32 "uint32" 22 32,
    U64 "uint64" 23 64,
    F16 "float16" 19 16,
    BF16 "bfloat16" 14 16,
    F32 "float32" 1 32,
    F64 "float64" 2 64,
    String "string" 7 64,
    Resource "resource" 20 64,
    I4 "int4" 29 4,
    U4 "uint4" 30 4,
    I2 "int2" 31 2,
    U2 "uint2" 32 2,
    F8E4M3FN "float8_e4m3fn" 25 8,
    F8E4M3FNUZ "float8_e4m3fnuz" 26 8,
    F8E5M2 "float8_e5m2" 24 8,
    F8E5M2FNUZ "float8_e5m2fnuz" 28 8,
    F8E8M0 "float8_e8m0fnu" 90 8,
    F6E2M3 "float6_e2m3fn" 91 6,
    F6E3M2 "float6_e3m2fn" 92 6,
    F4E2M1 "float4_e2m1fn" 33 4,
}

impl DType {
    /// The dtype with TensorFlow's `DataType` number `code`.
    pub fn from_code(code: i32) -> Option<DType> {
        Self::ALL.iter().copied().find(|dtype| dtype.code() == code)
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
    }

    /// The largest finite number of a float type.
    pub fn largest_float(self) -> Option<f64> {
        match self {
            DType::F16 => Some(half::f16::MAX.into()),
            DType::BF16 => Some(half::bf16::MAX.into()),
            DType::F32 => Some(f32::MAX.into()),
            DType::F64 => Some(f64::MAX),
            _ => None,
        }
    }

    /// Whether this is a 16-bit float, which is computed in `float32`.
    pub fn is_half(self) -> bool {
        matches!(self, DType::F16 | DType::BF16)
    }

    /// `float32` for a half, and otherwise itself.
    pub fn widened(self) -> DType {
        if self.is_half() { DType::F32 } else { self }
    }

    /// Whether this is an unsigned integer type.
    pub fn is_unsigned(self) -> bool {
        matches!(self, DType::U8 | DType::U16 | DType::U32 | DType::U64)
    }

    /// Whether this is an integer type. `bool` is not.
    pub fn is_int(self) -> bool {
        self.is_unsigned() || matches!(self, DType::I8 | DType::I16 | DType::I32 | DType::I64)
    }

    /// Whether this is an integer or floating-point type.
    pub fn is_number(self) -> bool {
        self.is_int() || self.is_float()
    }

    /// Whether this is an integer of under 8 bits or a float of up to 8. Those are moved and converted, but have
    /// no arithmetic, so they count as neither [integers](DType::is_int) nor [floats](DType::is_float).
    pub fn is_small(self) -> bool {
        self.size() == 1 && !matches!(self, DType::Bool | DType::I8 | DType::U8)
    }

    /// The least and the largest value of an integer type, small or not, as nearly as an `f64` has them.
    pub fn int_range(self) -> Option<[f64; 2]> {
        let count = 2f64.powi(self.bits() as i32);
        if self.is_unsigned() || matches!(self, DType::U4 | DType::U2) {
            return Some([0.0, count - 1.0]);
        }
        (self.is_int() || matches!(self, DType::I4 | DType::I2)).then_some([-count / 2.0, count / 2.0 - 1.0])
    }

    /// Whether elements are [`Object`](crate::Object)s on the host rather than plain bytes.
    #[inline]
    pub fn is_object(self) -> bool {
        matches!(self, DType::String | DType::Resource)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A Rust type that stores the elements of a numeric dtype. `bool` is stored as a `u8` of 0 or 1.
pub trait Scalar: bytemuck::Pod + PartialOrd + fmt::Debug + Send + Sync {
    /// The dtype that this type stands for.
    const DTYPE: DType;
}

macro_rules! scalars {
    ($($rust:ty: $dtype:ident),+) => {
        $(impl Scalar for $rust { const DTYPE: DType = DType::$dtype; })+
    };
}

scalars!(i8: I8, i16: I16, i32: I32, i64: I64, u8: U8, u16: U16, u32: U32, u64: U64);
scalars!(f16: F16, bf16: BF16, f32: F32, f64: F64);
