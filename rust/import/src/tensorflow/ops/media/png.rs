//! PNG, with the conversions that TensorFlow asks of libpng.

use std::io::Cursor;

use hilt_core::{DType, Error, Result, Scalar, Tensor, ensure, error};
use png::{BitDepth, ColorType, Decoder, DecodingError, Transformations};

use super::grey::Grey;
use super::limits::{check_length, check_pixels};

/// The most bytes that one of deflate stands for.
const BEST_RATIO: usize = 1032;

fn failure(cause: DecodingError) -> Error {
    error!(InvalidArgument, "{cause}")
}

/// How the decoder's pixels become the result's.
struct Conversion {
    from: usize,
    to: usize,
    /// The alpha of a file that has none.
    opaque: u16,
    grey: Grey,
}

impl Conversion {
    /// `read` gives the value of a sample of `N` bytes, and `write` makes an element of that.
    fn apply<const N: usize, T: Scalar>(
        &self,
        (decoded, shape): (&[u8], &[usize]),
        read: impl Fn([u8; N]) -> u16,
        write: impl Fn(u16) -> T,
    ) -> Result<Tensor> {
        fn each<const N: usize, const FROM: usize, const TO: usize, T>(
            (samples, result): (&[[u8; N]], &mut [T]),
            (read, write): (impl Fn([u8; N]) -> u16, impl Fn(u16) -> T),
            convert: impl Fn([u16; FROM]) -> [u16; TO],
        ) {
            for (to, from) in result.as_chunks_mut().0.iter_mut().zip(samples.as_chunks().0) {
                *to = convert(from.map(&read)).map(&write);
            }
        }
        Tensor::build_as(shape, |result| {
            let (ends, codec, opaque) = ((decoded.as_chunks().0, result), (read, write), self.opaque);
            match (self.from, self.to) {
                (1, 3) => each(ends, codec, |[v]| [v; 3]),
                (1, 4) => each(ends, codec, |[v]| [v, v, v, opaque]),
                (2, 1) => each(ends, codec, |[v, _]| [v]),
                (2, 3) => each(ends, codec, |[v, _]| [v; 3]),
                (2, 4) => each(ends, codec, |[v, a]| [v, v, v, a]),
                (3, 1) => each(ends, codec, |rgb| [self.grey.of(rgb)]),
                (3, 4) => each(ends, codec, |[r, g, b]| [r, g, b, opaque]),
                (4, 1) => each(ends, codec, |[r, g, b, _]| [self.grey.of([r, g, b])]),
                (4, 3) => each(ends, codec, |[r, g, b, _]| [r, g, b]),
                _ => each(ends, codec, |[v]| [v]),
            }
            Ok(())
        })
    }
}

/// The image, as `uint16` if it `is_wide`, and otherwise as `uint8`.
pub fn decode(file: &[u8], channels: usize, is_wide: bool) -> Result<Tensor> {
    let mut decoder = Decoder::new(Cursor::new(file));
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    let header = decoder.read_header_info().map_err(failure)?;
    let (height, width) = (header.height as usize, header.width as usize);
    let (color, bits) = (header.color_type, header.bit_depth as usize);
    check_pixels(1, height, width)?;
    check_length(file, height * width * color.samples() * bits / 8, BEST_RATIO)?;
    decoder.set_transformations(Transformations::EXPAND);
    let mut reader = decoder.read_info().map_err(failure)?;
    // The decoder would panic.
    if let (ColorType::Indexed, Some(palette)) = (color, &reader.info().palette) {
        let len = palette.len();
        ensure!(
            len % 3 == 0 && len <= 3 * 256,
            "its palette of {len} bytes is not up to 256 colours of 3 bytes"
        );
    }
    let (expanded, depth) = reader.output_color_type();
    let (from, is_deep) = (expanded.samples(), depth == BitDepth::Sixteen);
    let to = match (channels, color) {
        (0, ColorType::Indexed) => from,
        (0, _) => color.samples(),
        _ => channels,
    };
    let gamma = reader.info().gamma().filter(|_| from >= 3 && to == 1).map(|gamma| gamma.into_scaled());
    let decoded = Tensor::build(DType::U8, &[height, width, from << usize::from(is_deep)], |bytes| {
        reader.next_frame(bytes).and_then(|_| reader.finish()).map_err(failure)
    })?;
    if from == to && !is_deep && !is_wide {
        return Ok(decoded);
    }
    // TensorFlow takes the added alpha from the file's depth, even where it widens the other samples.
    let opaque = u16::MAX >> (16 - bits);
    let conversion = Conversion { from, to, opaque, grey: Grey::new(gamma, is_deep, is_wide) };
    let (source, byte) = ((decoded.as_slice()?, &[height, width, to][..]), |[byte]: [u8; 1]| u16::from(byte));
    match (is_deep, is_wide) {
        (false, false) => conversion.apply(source, byte, |value| value as u8),
        (false, true) => conversion.apply(source, byte, |value| value * 257),
        (true, false) => conversion.apply(source, u16::from_be_bytes, |value| (value >> 8) as u8),
        (true, true) => conversion.apply(source, u16::from_be_bytes, |value| value),
    }
}
