//! Conversions of the [small types](DType::is_small). A back end only moves their bytes.

use hilt_core::{DType, Layout, Result, Tensor};

use crate::Val;

/// Which power of two a number becomes in `float8_e8m0fnu`. The other small floats round to the nearest, with
/// ties to even.
#[derive(Clone, Copy)]
pub enum Rounding {
    /// The next above.
    Up,
    /// The next below.
    Down,
    /// The nearest, or at a tie the larger.
    Nearest,
}

/// Which codes of a float are no finite number.
#[derive(Clone, Copy, PartialEq)]
enum Specials {
    None,
    /// Those of the top exponent, as in IEEE 754.
    Ieee,
    /// The largest of each sign is NaN.
    TopNan,
    /// What would be -0 is NaN.
    ZeroNan,
}

/// A float with a sign, an exponent and a mantissa.
#[derive(Clone, Copy)]
struct Format {
    /// The code of the sign bit, which is also the number of magnitudes.
    sign: f64,
    mantissa: i32,
    bias: i32,
    specials: Specials,
}

impl Format {
    fn of(dtype: DType) -> Option<Format> {
        let (mantissa, bias, specials) = match dtype {
            DType::F8E4M3FN => (3, 7, Specials::TopNan),
            DType::F8E4M3FNUZ => (3, 8, Specials::ZeroNan),
            DType::F8E5M2 => (2, 15, Specials::Ieee),
            DType::F8E5M2FNUZ => (2, 16, Specials::ZeroNan),
            DType::F6E2M3 => (3, 1, Specials::None),
            DType::F6E3M2 => (2, 3, Specials::None),
            DType::F4E2M1 => (1, 1, Specials::None),
            _ => return None,
        };
        Some(Format { sign: power(dtype.bits() as i32 - 1), mantissa, bias, specials })
    }

    /// The code of the largest finite number.
    fn largest(self) -> f64 {
        match self.specials {
            Specials::None | Specials::ZeroNan => self.sign - 1.0,
            Specials::TopNan => self.sign - 2.0,
            Specials::Ieee => self.sign - 1.0 - power(self.mantissa),
        }
    }

    /// The `float32` values of `codes`.
    fn decode(self, codes: Val) -> Val {
        let codes = codes.cast(DType::I32);
        let size = codes & (self.sign - 1.0);
        let normal = size * power(23 - self.mantissa) + f64::from(127 - self.bias) * power(23);
        let subnormal = size.cast(DType::F32) * power(1 - self.bias - self.mantissa);
        let bits = size.less(power(self.mantissa)).select(subnormal.bitcast(DType::I32), normal);
        let [infinity, nan] = [f32::INFINITY, f32::NAN].map(|x| f64::from(x.to_bits()));
        let finite = || size.less_equal(self.largest());
        let bits = match self.specials {
            Specials::None => bits,
            Specials::Ieee => {
                finite().select(bits, size.equal(self.largest() + 1.0).select(bits.like(infinity), nan))
            }
            Specials::TopNan => finite().select(bits, nan),
            Specials::ZeroNan => codes.equal(self.sign).select(bits.like(nan), bits),
        };
        codes.less(self.sign).select(bits, bits | f64::from(i32::MIN)).bitcast(DType::F32)
    }

    /// The codes of `x`, as whole numbers of its own dtype. Every product is by a power of two, and so is exact.
    fn encode(self, x: Val, saturate: bool) -> Val {
        let Wide { int, unit, bias } = Wide::of(x.dtype());
        // The limit is above every format's range.
        let size = x.abs().min(power(20));
        let exponent = size.max(power(1 - self.bias)).bitcast(int) & -unit;
        let inverse = (exponent.like(2.0 * bias * unit) - exponent).bitcast(x.dtype());
        let binades = exponent.cast(x.dtype()) * unit.recip() - (bias + f64::from(1 - self.bias));
        // A mantissa that rounds up carries into the exponent.
        let code = (size * inverse * power(self.mantissa)).round() + binades * power(self.mantissa);
        // The code after the largest is each format's infinity or NaN.
        let overflows = !saturate && self.specials != Specials::None;
        let code = code.min(self.largest() + f64::from(u8::from(overflows)));
        let nan = match self.specials {
            Specials::None => 0.0,
            Specials::Ieee => self.sign - 2.0,
            Specials::TopNan => self.sign - 1.0,
            Specials::ZeroNan => self.sign,
        };
        let (code, negative) = (x.equal(x).select(code, nan), x.bitcast(int).less(0.0));
        let negative = match self.specials {
            Specials::ZeroNan => negative & code.greater(0.0) & code.less(self.sign),
            // As in `ml_dtypes`, NaN becomes the zero of the other sign.
            Specials::None => negative.equal(x.equal(x)),
            _ => negative,
        };
        negative.select(code + self.sign, code)
    }
}

/// The fields of a `float32` or a `float64`.
struct Wide {
    /// What holds its bits.
    int: DType,
    /// The lowest bit of its exponent.
    unit: f64,
    bias: f64,
}

impl Wide {
    fn of(dtype: DType) -> Wide {
        match dtype {
            DType::F64 => Wide { int: DType::I64, unit: power(52), bias: 1023.0 },
            _ => Wide { int: DType::I32, unit: power(23), bias: 127.0 },
        }
    }
}

fn power(exponent: i32) -> f64 {
    2f64.powi(exponent)
}

/// The `float32` values of the `codes` of `float8_e8m0fnu`. The least is subnormal.
fn decode_power(codes: Val) -> Val {
    let codes = codes.cast(DType::I32);
    let bits = (codes * power(23)).max(power(22));
    codes.less(255.0).select(bits, f64::from(f32::NAN.to_bits())).bitcast(DType::F32)
}

/// The codes of `x` in `float8_e8m0fnu`. It works on bits, as a GPU may take subnormals for zero.
fn encode_power(x: Val, saturate: bool, rounding: Rounding) -> Val {
    let Wide { int, unit, bias } = Wide::of(x.dtype());
    let bits = x.bitcast(int).max(0.0);
    // The code, with the mantissa as its fraction.
    let exact = match int {
        DType::I32 => bits.less(unit).select(bits * 2.0 - unit, bits),
        _ => bits - (bias - 127.0) * unit,
    };
    let bounded = exact.max(0.0).min(254.0 * unit);
    let carry = match rounding {
        Rounding::Up => unit - 1.0,
        Rounding::Down => 0.0,
        Rounding::Nearest => unit / 2.0,
    };
    let code = ((bounded + carry) & -unit).cast(x.dtype()) * unit.recip();
    if saturate { x.equal(x) } else { bounded.equal(exact) }.select(code, 255.0)
}

/// The entries of `table` that the bytes of `codes` name, under the layout of `codes`.
fn looked_up(codes: &Tensor, table: &Tensor) -> Option<Result<Tensor>> {
    let span = codes.layout().span();
    let stored = codes.view(Layout { offset: span.start, ..Layout::dense(&[span.len()]) });
    let (bytes, entries) = (stored.as_bytes()?, table.as_bytes()?);
    let values = Tensor::build_in_chunks(table.dtype(), &[span.len()], |start, chunk| {
        match table.dtype().size() {
            1 => copy_entries::<1>(entries, &bytes[start..], chunk),
            _ => copy_entries::<4>(entries, &bytes[start / 4..], chunk),
        }
        Ok(())
    });
    Some(values.map(|values| values.view(codes.layout().within_span())))
}

fn copy_entries<const SIZE: usize>(table: &[u8], codes: &[u8], target: &mut [u8]) {
    let table = table.as_chunks::<SIZE>().0;
    for (value, &code) in target.as_chunks_mut::<SIZE>().0.iter_mut().zip(codes) {
        *value = table[usize::from(code)];
    }
}

impl<'a> Val<'a> {
    /// A scalar of its dtype.
    fn like(self, number: f64) -> Self {
        self.trace.number(number, self.dtype())
    }

    /// The values of a small type as `int8`, `uint8` or `float32`, which hold them all. Any other stays as it is.
    pub fn decoded(self) -> Self {
        let (trace, dtype) = (self.trace, self.dtype());
        if !dtype.is_small() {
            return self;
        }
        // Weights go through a table in one pass, where folding would keep the result of every step.
        let tabled = self.constant().filter(|codes| codes.layout().len() > 256 && !trace.is_inferring());
        let tabled = tabled.and_then(|codes| {
            let all = Tensor::from_bytes(dtype, &[256], &Vec::from_iter(0..=u8::MAX)).ok()?;
            looked_up(&codes, &trace.constant(all).decoded().constant()?)
        });
        if let Some(values) = tabled {
            return trace.or_fail(values.map(|values| trace.constant(values)));
        }
        let codes = self.bitcast(DType::U8);
        match (dtype.int_range(), Format::of(dtype)) {
            (Some([0.0, high]), _) => codes & high,
            (Some([low, high]), _) => (((codes & (high - low)) ^ -low) - -low).bitcast(DType::I8),
            (_, Some(format)) => format.decode(codes),
            _ => decode_power(codes),
        }
    }

    /// As the small `dtype`. A float that is out of range becomes the nearest finite one if it is to `saturate`
    /// or the type has nothing else, and otherwise infinite or NaN. For the small integers, as in `ml_dtypes`,
    /// an integer wraps, and a float is truncated, or is 0 if it is out of range.
    pub fn encoded(self, dtype: DType, saturate: bool, rounding: Rounding) -> Self {
        let x = self.decoded().widen();
        let wide = || if x.dtype() == DType::F64 { x } else { x.cast(DType::F32) };
        let codes = match (dtype.int_range(), Format::of(dtype)) {
            (Some([low, high]), _) if x.dtype().is_float() => {
                let fits = x.greater(low - 1.0) & x.less(high + 1.0);
                fits.select(x, 0.0).cast(DType::I8) & (high - low)
            }
            (Some([low, high]), _) => x.cast(DType::U8) & (high - low),
            (_, Some(format)) => format.encode(wide(), saturate).cast(DType::U8),
            _ => encode_power(wide(), saturate, rounding).cast(DType::U8),
        };
        codes.bitcast(dtype)
    }
}
