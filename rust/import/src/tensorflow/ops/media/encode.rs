//! Writing PNG and WAV files.

use std::io::Write;

use hilt_core::{Cancel, DType, Fact, Result, Tensor, Tensors, ensure, error};
use hilt_graph::Rule;
use hilt_graph::library::text::element;
use png::{BitDepth, ColorType, DeflateCompression, Encoder};

use super::limits::check_pixels;
use crate::tensorflow::ops::host::{build_objects, hosted, room, size, sized};

const WAV_HEADER: usize = 44;

/// One image's `pixels`, of `depth` bytes for each sample.
fn png_file(
    pixels: &[u8],
    [height, width, channels]: [usize; 3],
    depth: usize,
    level: u8,
    cancel: &Cancel,
) -> Result<Vec<u8>> {
    fn failure(cause: impl std::fmt::Display) -> hilt_core::Error {
        error!(Internal, "cannot write the PNG file: {cause}")
    }
    // Enough for pixels that do not compress.
    let mut file = room(pixels.len() + pixels.len() / 64 + 2 * height + 256)?;
    let mut encoder = Encoder::new(&mut file, width as u32, height as u32);
    encoder.set_color(
        [ColorType::Grayscale, ColorType::GrayscaleAlpha, ColorType::Rgb, ColorType::Rgba][channels - 1],
    );
    encoder.set_depth(if depth == 1 { BitDepth::Eight } else { BitDepth::Sixteen });
    encoder.set_deflate_compression(if level == 0 {
        DeflateCompression::NoCompression
    } else {
        DeflateCompression::Level(level)
    });
    let mut writer = encoder.write_header().map_err(failure)?;
    let (mut stream, mut row) = (writer.stream_writer().map_err(failure)?, Vec::new());
    for given in pixels.chunks(width * channels * depth) {
        cancel.check()?;
        given.clone_into(&mut row);
        if depth == 2 {
            row.as_chunks_mut::<2>().0.iter_mut().for_each(|sample| sample.reverse());
        }
        stream.write_all(&row).map_err(failure)?;
    }
    stream.finish().map_err(failure)?;
    writer.finish().map_err(failure)?;
    file.shrink_to_fit();
    Ok(file)
}

/// `(images)`, whose last three axes are those of one.
pub fn png(compression: i64) -> Result<Rule> {
    ensure!((-1..=9).contains(&compression), "compression must be in -1..=9, but is {compression}");
    let level = u8::try_from(compression).unwrap_or(6);
    let results = |facts: &[Fact]| {
        let batch = facts[0].dims.as_ref().map(|dims| dims[..dims.len().saturating_sub(3)].into());
        Ok(vec![Fact::new(DType::String, batch)])
    };
    Ok(hosted(1..=1, 1, results, move |operands, call| {
        let (images, dtype) = (&operands[0], operands[0].dtype());
        ensure!(matches!(dtype, DType::U8 | DType::U16), InvalidType, "an image cannot be of {dtype}");
        let Some((batch, &shape @ [height, width, channels @ 1..=4])) = images.shape().split_last_chunk()
        else {
            return Err(error!(InvalidArgument, "expected images of 1 to 4 channels, but got {images:?}"));
        };
        check_pixels(1, height, width).map_err(|error| error.about("cannot encode the image"))?;
        let pixels = images.as_bytes().unwrap_or_default().chunks(height * width * channels * dtype.size());
        Ok(Tensors::from_iter([build_objects(DType::String, batch, |files| {
            let mut bytes = 0;
            for (string, pixels) in files.iter_mut().zip(pixels) {
                let file = png_file(pixels, shape, dtype.size(), level, call.cancel)?;
                bytes += file.len();
                Tensor::check_string_bytes(bytes)?;
                *string = element(file);
            }
            Ok(())
        })?]))
    }))
}

/// Of 16-bit samples.
fn wav_file(audio: &Tensor, rate: i64) -> Result<Vec<u8>> {
    let &[_, channels @ 1..=0x7fff] = audio.shape() else {
        return Err(error!(InvalidArgument, "expected a matrix of 1 to 32767 channels, but got {audio:?}"));
    };
    let (samples, frame) = (audio.as_slice::<f32>()?, 2 * channels as u32);
    let per_second =
        u32::try_from(rate).ok().and_then(|rate| rate.checked_mul(frame)).filter(|&bytes| bytes > 0);
    let per_second = per_second.ok_or_else(|| error!(InvalidArgument, "the sample rate cannot be {rate}"))?;
    let length = WAV_HEADER + 2 * samples.len();
    Tensor::check_string_bytes(length)?;
    let after = |offset: usize| {
        u32::try_from(length - offset).map_err(|_| error!(InvalidArgument, "the sound is too long"))
    };
    let mut file = room(length)?;
    file.extend(b"RIFF");
    file.extend(after(8)?.to_le_bytes());
    file.extend(b"WAVEfmt ");
    // The format's length; PCM and the channels; the two rates; the bytes of a frame and the bits of a sample.
    let format = [16, 1 | (channels as u32) << 16, rate as u32, per_second, frame | 16 << 16];
    file.extend(format.into_iter().flat_map(u32::to_le_bytes));
    file.extend(b"data");
    file.extend(after(WAV_HEADER)?.to_le_bytes());
    file.extend(samples.iter().flat_map(|sample| ((sample * 32768.0).round() as i16).to_le_bytes()));
    Ok(file)
}

/// `(audio, sample_rate)`
pub fn wav() -> Rule {
    hosted(
        2..=2,
        1,
        |_| Ok(vec![sized(DType::String, &[])]),
        |operands, _| {
            let file = wav_file(&operands[0], size(&operands[1], "the sample rate")?)?;
            Ok(Tensors::from_iter([Tensor::from_objects(DType::String, &[], vec![element(file)])?]))
        },
    )
}
