//! A checkpoint is refused with a typed error, or gives values that are what it declares. The input is the
//! length of the data file in one byte, that file, and the index. Checksums always match while fuzzing.

#![no_main]

use hilt_fuzz::accepted;
use hilt_import::tensorflow::{Bundle, Key};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((data, index)) = bytes.split_first().and_then(|(&len, rest)| rest.split_at_checked(len.into()))
    else {
        return;
    };
    let prefix = std::env::temp_dir().join(format!("hilt-fuzz-{}", std::process::id()));
    let files = [("index", index), ("data-00000-of-00001", data)]
        .map(|(end, contents)| (prefix.with_extension(end), contents));
    files.iter().for_each(|(path, contents)| std::fs::write(path, contents).unwrap());
    if let Some(mut bundle) = accepted(Bundle::open(&prefix)) {
        for (name, slice) in
            [("plain", ""), ("plain", "2 3 1,1:-"), ("words", ""), ("parts", ""), ("parts", "4 2 1,2:0,1")]
        {
            let Some((fact, fetch)) = accepted(bundle.find(&Key { name: name.into(), slice: slice.into() }))
            else {
                continue;
            };
            accepted(fetch()).inspect(|value| fact.check(value).unwrap());
        }
    }
    files.iter().for_each(|(path, _)| std::fs::remove_file(path).unwrap());
});
