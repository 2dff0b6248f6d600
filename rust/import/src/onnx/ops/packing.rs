//! `Pack` and `Unpack`. Codes are the digits of groups, and the bits of those are laid end to end in words.

use hilt_core::prim::Reduction::{Min, Sum};
use hilt_core::{DType, Result, Tensor, ensure, error};
use hilt_graph::library::axis;
use hilt_graph::{Rule, Val};

use super::Site;

/// Numbers of `count` digits in base `radix`, along the last axis and lowest first.
#[derive(Clone, Copy)]
struct Digits {
    radix: u64,
    count: u32,
}

impl Digits {
    /// Numbers of this many `bits`, in digits of `unit` bits.
    fn of_bits(bits: u32, unit: u32) -> Digits {
        Digits { radix: 1 << unit, count: bits / unit }
    }

    /// The value of each place, in the dtype of `x`.
    fn places(self, x: Val) -> Result<Val> {
        let places = Vec::from_iter((0..self.count).map(|place| self.radix.pow(place)));
        Ok(x.trace.constant(Tensor::from_slice(&[places.len()], &places)?).cast(x.dtype()))
    }

    /// The numbers that these `digits` make, of which the last is filled up with zeros.
    fn join(self, digits: Val) -> Result<Val> {
        if self.count == 1 {
            return Ok(digits);
        }
        let (trace, last) = (digits.trace, digits.rank()? - 1);
        let (count, numbers) = (trace.int(self.count.into()), divided_up(digits.dim(-1), self.count));
        let sizes = trace.concat(&[digits.shape().part(0, -1), trace.vector(&[numbers, count])], 0);
        let rows = digits.span(last, trace.int(0), numbers * count).reshape(sizes);
        Ok((rows * self.places(rows)?).reduce(Sum, &[last + 1]))
    }

    /// The digits of these `numbers`.
    fn split(self, numbers: Val) -> Result<Val> {
        if self.count == 1 {
            return Ok(numbers);
        }
        let last = numbers.rank()? - 1;
        let shifted = numbers.unsqueeze(&[last + 1]) / self.places(numbers)?;
        let radix = self.radix as f64;
        let digits =
            if self.radix.is_power_of_two() { shifted & (radix - 1.0) } else { shifted.floor_mod(radix) };
        Ok(digits.reshape(numbers.shape_with(last, numbers.dim(-1) * f64::from(self.count))))
    }
}

fn divided_up(size: Val, by: u32) -> Val {
    (size + f64::from(by - 1)) / f64::from(by)
}

/// `x`, or an error with `message` unless all of it is below `limit`.
fn below<'a>(x: Val<'a>, limit: u64, message: &str) -> Val<'a> {
    let largest = x.trace.constant(Tensor::scalar(limit - 1)).cast(x.dtype());
    x.check(x.less_equal(largest).flat().reduce(Min, &[0]), message)
}

/// What the attributes say.
#[derive(Clone, Copy)]
struct Packing {
    group: Digits,
    /// The number of values that a group has.
    limit: u64,
    axis: i64,
}

impl Packing {
    fn read(site: &mut Site) -> Result<Packing> {
        let [bits, radix, size] =
            ["bits", "radix", "group_size"].map(|name| site.attrs.optional::<i64>(name));
        let group = match (bits?, radix?, size?) {
            (Some(bits @ 1..=8), None, None) => Digits { radix: 1 << bits, count: 1 },
            (None, Some(radix @ 2..=256), Some(size @ 1..)) => {
                Digits { radix: radix as u64, count: size.min(64) as u32 }
            }
            _ => {
                return Err(error!(
                    InvalidArgument,
                    "expected either bits from 1 to 8, or a radix from 2 to 256 and a positive group_size"
                ));
            }
        };
        let limit = (group.radix as i64).checked_pow(group.count);
        let limit =
            limit.ok_or_else(|| error!(InvalidArgument, "radix to the group_size must fit an int64"))?;
        Ok(Packing { group, limit: limit as u64, axis: site.attrs.or("axis", -1)? })
    }

    /// The bits of a group.
    fn width(self) -> u32 {
        (self.limit - 1).ilog2() + 1
    }

    /// What holds both a group and a `word`.
    fn register(self, word: DType) -> DType {
        match self.width() {
            33.. => DType::U64,
            9.. => DType::U32,
            _ => word,
        }
    }

    /// A group and a `word`, in the widest digits that divide both.
    fn units(self, word: DType) -> [Digits; 2] {
        let unit = (1 << self.width().trailing_zeros()).min(word.bits() as u32);
        [self.width(), word.bits() as u32].map(|bits| Digits::of_bits(bits, unit))
    }

    /// `convert` on `x`, with the packed axis last.
    fn along<'a>(self, x: Val<'a>, convert: impl FnOnce(Val<'a>) -> Result<Val<'a>>) -> Result<Val<'a>> {
        let rank = x.rank_at_least(1, "the input")?;
        let axis = axis(self.axis, rank)?;
        convert(x.move_axis(axis, rank - 1)?)?.move_axis(rank - 1, axis)
    }

    fn pack(self, codes: Val, word: DType) -> Result<Val> {
        let codes = codes.typed("uint8", |dtype| dtype == DType::U8);
        let codes = match self.group.radix {
            256 => codes,
            radix => below(codes, radix, &format!("the codes must be below {radix}")),
        };
        let [of_group, of_word] = self.units(word);
        let groups = self.group.join(codes.cast(self.register(word)))?;
        Ok(of_word.join(of_group.split(groups)?)?.cast(word))
    }

    fn unpack<'a>(self, words: Val<'a>, count: Val<'a>) -> Result<Val<'a>> {
        let (word, last, zero) = (words.dtype(), words.rank()? - 1, words.trace.int(0));
        ensure!(is_word(word), InvalidType, "expected uint8 or uint32, but got {word}");
        let [of_group, of_word] = self.units(word);
        let count = count.index().of_rank(0, "the count must be a scalar");
        // A word holds 32 codes at most, and within that no size overflows.
        let is_possible = count.greater_equal(0.0) & count.less_equal(words.dim(-1) * 32.0);
        let units = divided_up(count, self.group.count) * f64::from(of_group.count);
        let fits = is_possible & divided_up(units, of_word.count).equal(words.dim(-1));
        let words = words.check(fits, "the number of words does not suit the count");
        let groups =
            of_group.join(of_word.split(words.cast(self.register(word)))?.slice(last, zero, units, 1))?;
        let groups = match self.limit.is_power_of_two() {
            true => groups,
            false => below(groups, self.limit, &format!("a group's value must be below {}", self.limit)),
        };
        Ok(self.group.split(groups)?.slice(last, zero, count, 1).cast(DType::U8))
    }
}

fn is_word(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::U32)
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "Pack" => {
            let (packing, word) =
                (Packing::read(site)?, site.dtype_attr("output_type")?.unwrap_or(DType::U8));
            ensure!(is_word(word), "output_type must be uint8 or uint32, not {word}");
            Rule::new(1..=1, move |args| packing.along(args[0], |codes| packing.pack(codes, word)))
                .giving(word)
        }
        "Unpack" => {
            let packing = Packing::read(site)?;
            Rule::new(2..=2, move |args| packing.along(args[0], |words| packing.unpack(words, args[1])))
                .giving(DType::U8)
        }
        _ => return Ok(None),
    }))
}
