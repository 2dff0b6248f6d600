"""Operators on strings, against onnxruntime."""

# ruff: noqa: RUF001

import itertools
import random
import unicodedata

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_oracle import (
    EVERY,
    INF,
    NAN,
    assert_same,
    declare,
    load,
    model,
    node,
    onnx_type,
    onnxruntime_session,
    ort_errors,
    run_hilt,
    run_onnxruntime,
    run_reference,
)

import hilt
from hilt.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError

REFUSALS = ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.InvalidGraph, ort_errors.RuntimeException
# onnxruntime needs its locale to be installed, and this one always is.
UNICODE = "C.UTF-8"
TEXTS = ["", " ", "The cat,, sat", "  a  b\tc ", ",x,", "naïve café, Ünï", "日本語 の,文", "a\nb", "😀 ab_1"]


def strings(values):
    return np.array(values, object)


def decoded(value):
    value = strings(value) if isinstance(value, bytes) else np.asarray(value)
    if value.dtype != object:
        return value
    return strings([text.decode() for text in value.flat]).reshape(value.shape)


def single(op, x, shape=None, outputs="y", **attributes):
    results = [onnx.ValueInfoProto(name=name) for name in outputs.split()]
    nodes, inputs = [node(op, "x", outputs, **attributes)], [declare("x", x.dtype, shape)]
    return model(nodes, inputs, results, opset=21, domains=["com.microsoft"])


def run(op, x, **attributes):
    return decoded(run_hilt(single(op, x, **attributes), {"x": x})[0])


def agree(op, x, **attributes):
    """With known sizes, unknown sizes, and an unknown rank."""
    expected = run_onnxruntime(single(op, x, **attributes), {"x": x})
    for shape in x.shape, [None] * x.ndim, None:
        loaded = load(single(op, x, shape, **attributes))
        with hilt.Session(loaded) as sess:
            values = sess.run(list(loaded.outputs), {"x": x})
        for tensor, value, wanted in zip(loaded.outputs.values(), values, expected, strict=True):
            assert_same(decoded(value), wanted)
            assert tensor.dtype.name == ("string" if wanted.dtype == object else wanted.dtype.name)
            assert tensor.shape.is_compatible_with(wanted.shape)


def both_refuse(op, x, word, **attributes):
    with pytest.raises(REFUSALS):
        run_onnxruntime(single(op, x, **attributes), {"x": x})
    with pytest.raises(InvalidArgumentError, match=word):
        run(op, x, **attributes)


@pytest.mark.parametrize("locale", ["C", "POSIX", UNICODE])
@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize("sensitive", [0, 1])
def test_normalizer(locale, action, sensitive):
    words = ["The", "the", "", "ÉTÉ", "été", "Straße", "ΟΔΟΣ", "οδος", "οδοσ", "İı", "two words"]
    options = {"locale": locale, "case_change_action": action, "is_case_sensitive": sensitive}
    for x in words, [words], ["the"], [["the", "the"]]:
        agree("StringNormalizer", strings(x), **options)
        agree("StringNormalizer", strings(x), stopwords=["the", "Été", "οδος"], **options)
    agree("StringNormalizer", strings(words), stopwords=[""], **options)


@pytest.mark.parametrize("action", ["LOWER", "UPPER"])
def test_every_character_changes_case_as_in_the_c_library(action):
    # Each has its own version of Unicode, so only the characters of an early one count.
    def is_old(c):
        return unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs")

    x = strings(["".join(filter(is_old, map(chr, range(1, 0x20000))))])
    (actual,) = run("StringNormalizer", x, case_change_action=action)
    proto = single("StringNormalizer", x, case_change_action=action, locale=UNICODE)
    ((expected,),) = run_onnxruntime(proto, {"x": x})
    assert [(a, b) for a, b in zip(actual, expected, strict=True) if a != b and is_old(a) and is_old(b)] == []
    assert sum(a != c for a, c in zip(actual, x[0], strict=True)) > 700


@pytest.mark.parametrize(
    ("locale", "upper", "lower"),
    [("de_DE.UTF-8", "IIIİÄß", "iıiiäß"), ("en-US", "IIIİÄß", "iıiiäß"), ("tr_TR.UTF-8", "İIIİÄß", "iııiäß")],
)
def test_a_locale_need_not_be_installed(locale, upper, lower):
    for action, expected in ("UPPER", upper), ("LOWER", lower):
        x = strings(["iıIİäß"])
        assert run("StringNormalizer", x, locale=locale, case_change_action=action) == [expected]


def test_what_the_normalizer_refuses():
    for shape in (), (0,), (1, 0), (2, 1), (1, 1, 1):
        both_refuse("StringNormalizer", np.full(shape, "a", object), r"\[1, n\]", locale="C")
    with pytest.raises(UnimplementedError, match="Klingon"):
        run("StringNormalizer", strings(["a"]), locale="Klingon")
    with pytest.raises(InvalidArgumentError, match="UTF-8"):
        run("StringNormalizer", strings([b"\xff"]))


@pytest.mark.parametrize("delimiter", [None, "", " ", ",", ",,", "の"])
@pytest.mark.parametrize("maxsplit", [None, -1, 0, 1, 2])
def test_split(delimiter, maxsplit):
    for x in TEXTS, [TEXTS[:4], TEXTS[4:8]], "a b,c", [""], [], [[], []]:
        agree("StringSplit", strings(x), outputs="y counts", delimiter=delimiter, maxsplit=maxsplit)


def tokenizer(**attributes):
    return {"domain": "com.microsoft", "mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "way",
    [
        {"tokenexp": "."},
        {"separators": [""]},
        *(
            {**way, "mincharnum": least}
            for least in (1, 3)
            for way in [
                {"tokenexp": r"\w+"},
                {"tokenexp": r"\b\w\w+\b"},
                {"tokenexp": r"\pL+"},
                {"tokenexp": "c|ca|cat|a*"},
                {"tokenexp": "^.|.$"},
                {"separators": [" "]},
                {"separators": [",", r"\s+", "の"]},
                {"separators": [" |  b", "^a"]},
                {"separators": [r"\b"]},
            ]
        ),
    ],
    ids=str,
)
def test_tokenizer(way, mark):
    for x in TEXTS, [TEXTS[:4], TEXTS[4:8]], ["", ""], [" "]:
        agree("Tokenizer", strings(x), **tokenizer(mark=mark, **way))


def test_the_tokens_of_no_strings_have_their_axis_too():
    for shape in (0,), (2, 0), (0, 2):
        assert run("Tokenizer", np.zeros(shape, object), **tokenizer(tokenexp="a")).shape == (*shape, 0)


def test_what_the_tokenizer_refuses():
    x = strings(["a"])
    both_refuse("Tokenizer", x, "tokenexp", **tokenizer())
    both_refuse("Tokenizer", x, "tokenexp", **tokenizer(tokenexp=""))
    both_refuse("Tokenizer", x, "mincharnum", **tokenizer(tokenexp=".", mincharnum=2))
    both_refuse("Tokenizer", x, "mincharnum", **tokenizer(tokenexp="a", mincharnum=0))
    both_refuse("Tokenizer", x, "pattern", **tokenizer(separators=["a", "("]))
    both_refuse("Tokenizer", strings([[["a"]]]), "rank", **tokenizer(tokenexp="a"))
    with pytest.raises(InvalidArgumentError, match="UTF-8"):
        run("Tokenizer", strings([b"\xc3"]), **tokenizer(tokenexp="a"))


def test_padding_is_within_the_limit_of_strings():
    with pytest.raises(ResourceExhaustedError, match="limit"):
        run("Tokenizer", strings(["a" * 10_000, *[""] * 10_000]), **tokenizer(tokenexp="."))


# Pieces of patterns, many of which mean something else to Rust's or Python's own syntax.
SYNTAX = r"""
    a b k é . ^ $ | * + ? *? ( ) ( ) (?: (?i) (?i: (?-i) (?s) (?m) (?U) (?x) (?P<n> (?= (?) (?-) [ ] [^ - &&
    ~~ { } {2} {1,} {0,2} {,2} {2,1} {01} {1001} \d \D \s \S \w \W \b \B \A \z \Z \< \_ \- \Q \E \pL \PL
    \p{Lu} \p{^Ll} \p{Greek} \pC \p{Any} \p{Zl} \p{Nope} [:alpha:] [[:upper:]] [[:^space:]] [a-k] [^k] []a]
    [\d-a] \141 \0 \1 \8 \x61 \x{e9} \x6 \n \v \e \u0061
""".split()  # noqa: SIM905
LETTERS = "aabbkKéÉ\u212aλ1٣_ -&]{<\n\v"


@pytest.mark.parametrize("seed", range(4))
def test_random_patterns_mean_what_they_do_to_re2(seed):
    rng, valid, matched = random.Random(seed), 0, 0
    x = strings(["", *LETTERS, *("".join(rng.choices(LETTERS, k=rng.randint(2, 6))) for _ in range(60))])
    for _ in range(250):
        pattern = "".join(rng.choices(SYNTAX, k=rng.randint(1, 5)))
        protos = [single("RegexFullMatch", x, pattern=pattern)]
        # RE2 also finds `\B` between the bytes of one character.
        protos += [] if r"\B" in pattern else [single("Tokenizer", x, **tokenizer(tokenexp=pattern))]
        try:
            sessions = [onnxruntime_session(proto) for proto in protos]
        except REFUSALS:
            with pytest.raises(InvalidArgumentError, match="pattern"):
                load(protos[0])
                pytest.fail(f"accepted {pattern!r}")
            continue
        expected = [session.run(None, {"x": x})[0] for session in sessions]
        for proto, wanted in zip(protos, expected, strict=True):
            assert decoded(run_hilt(proto, {"x": x})[0]).tolist() == wanted.tolist(), pattern
        valid, matched = valid + 1, matched + expected[0].any()
    assert valid > 60 and matched > 20


def test_full_match_of_any_shape():
    for x in "ab", [], [[], []], [["a", "ab"], ["abc", "xab"]]:
        agree("RegexFullMatch", strings(x), pattern="a|ab")
    assert run("RegexFullMatch", strings([b"\xff", b"a"]), pattern=".*").tolist() == [False, True]


@pytest.mark.parametrize(
    "pattern",
    ["(" * 100_000, "a" + "(?i)*" * 100_000, "(a{100}){100}", r"\pL" * 100_000, r"\pL{1000}" * 10],
    ids=["groups", "repetitions", "counts", "classes", "states"],
)
def test_a_huge_pattern_is_refused(pattern):
    with pytest.raises(InvalidArgumentError, match=r"limit|more than 1000"):
        run("RegexFullMatch", strings(["a"]), pattern=pattern)


def test_one_byte_of_a_character_is_refused_by_name():
    with pytest.raises(UnimplementedError, match=r"\\C is not"):
        run("RegexFullMatch", strings(["a"]), pattern=r"\C")


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize("dtype", ["int32", "int64", object])
def test_random_ngrams(mode, dtype):
    rng, words = np.random.default_rng(0), strings(["", "a", "é", "a b", "other"])
    for (least, most), skips in itertools.product([(1, 1), (1, 3), (2, 2), (2, 3)], [0, 2]):
        grams = [rng.permutation(list(itertools.product(range(4), repeat=n)))[: 3**n] for n in (1, 2, 3)]
        pool, count = np.concatenate([own.ravel() for own in grams]), sum(map(len, grams))
        attributes = {
            "mode": mode,
            "min_gram_length": least,
            "max_gram_length": most,
            "max_skip_count": skips,
            "ngram_counts": [0, 3, 21],
            "ngram_indexes": rng.integers(0, count + 5, count).tolist(),
            "weights": rng.uniform(0, 2, count).tolist() if skips else None,
            **({"pool_strings": list(words[pool])} if dtype is object else {"pool_int64s": pool.tolist()}),
        }
        for shape in (), (0,), (2, 0), (1,), (30,), (3, 17):
            x = rng.integers(0, 5, shape)
            agree("TfIdfVectorizer", np.asarray(words[x] if dtype is object else x, dtype), **attributes)


NGRAMS = {
    "mode": "TF",
    "min_gram_length": 1,
    "max_gram_length": 2,
    "max_skip_count": 0,
    "ngram_counts": [0, 2],
    "ngram_indexes": [0, 1, 2],
    "pool_int64s": [5, 6, 5, 6],
}


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"mode": None}, "mode"),
        ({"min_gram_length": 0}, "lengths"),
        ({"max_gram_length": 3}, "lengths"),
        ({"max_skip_count": -1}, "max_skip_count"),
        ({"ngram_counts": [0, 1]}, "whole 2-grams"),
        ({"ngram_counts": [0, 9]}, "whole 1-grams"),
        ({"ngram_indexes": [0, -1, 2]}, "ngram_indexes"),
        ({"ngram_indexes": [0, 1]}, "too short"),
        ({"ngram_indexes": [0, 1, 2**63 - 1]}, "too"),
        ({"weights": [1.0]}, "weights"),
        ({"pool_int64s": [5, 5, 5, 6]}, "twice"),
        ({"pool_int64s": None}, "pool_strings"),
        ({"pool_int64s": None, "pool_strings": list("abab")}, "strings"),
    ],
    ids=str,
)
def test_damaged_ngrams(change, word):
    with pytest.raises((InvalidArgumentError, ResourceExhaustedError), match=word):
        run("TfIdfVectorizer", np.int64([5, 6]), **NGRAMS | change)


def test_skips_end_with_the_row():
    skipping = NGRAMS | {"max_skip_count": 2**63 - 1}
    assert run("TfIdfVectorizer", np.int64([5, 6, 0, 6]), **skipping).tolist() == [1, 2, 2]


@pytest.mark.parametrize("dtype", EVERY)
def test_numbers_to_text_and_back(dtype):
    rng = np.random.default_rng(0)
    x = np.frombuffer(rng.bytes(8 * 200), dtype) if dtype != "bool" else np.array([True, False])
    if x.dtype.kind == "f":
        plain = [
            0,
            -0.0,
            1,
            0.1,
            1e-4,
            1e-5,
            0.000099999999,
            99999999.5,
            12345678,
            1e8,
            1234.5,
            INF,
            -INF,
            NAN,
        ]
        with np.errstate(over="ignore"):
            x = np.concatenate([x, np.array(plain).astype(dtype)])
    for given in x, x[:4].reshape(2, -1), x[:0], x[:1].reshape(()):
        agree("Cast", given, to=TensorProto.STRING)
        agree("Cast", run("Cast", given, to=TensorProto.STRING), to=onnx_type(dtype))


@pytest.mark.parametrize("dtype", EVERY)
def test_text_gives_the_number_that_it_starts_with(dtype):
    texts = [" 12 kg", "+3", "-1", "300", "100.5", "1e2", "1E-2x", "7e", "7e+", "5.", "007", "\t\v-0", "1,5"]
    if np.dtype(dtype).kind == "f":
        texts += [".5", "+INF", "-inf", "Infinity", "nAn", "1e39"]
    agree("Cast", strings(texts), to=onnx_type(dtype))
    for text in "", " ", "true", ".", "-", "e5", "- 1", "٣":
        both_refuse("Cast", strings([text]), "not a number", to=onnx_type(dtype))
    both_refuse("Cast", strings(["9" * 400]), "out of range", to=onnx_type(dtype))


def test_hexadecimal_text_is_not_taken_for_zero():
    with pytest.raises(InvalidArgumentError, match="decimal"):
        run("Cast", strings(["0x10"]), to=TensorProto.FLOAT)


@pytest.mark.parametrize("narrow", ["FLOAT16", "BFLOAT16", "FLOAT8E4M3FN", "INT4", "UINT4"])
def test_text_through_a_narrow_type(narrow):
    nodes = [node("Cast", "x", "n", to=getattr(TensorProto, narrow)), node("CastLike", "n x", "y")]
    proto = model(nodes, [declare("x", object)], [declare("y", object)], opset=21)
    feeds = {"x": strings(["1.1", "-3", "7", "1000"])}
    assert_same(decoded(run_hilt(proto, feeds)[0]), run_onnxruntime(proto, feeds)[0])


def test_a_half_is_rounded_before_it_is_written():
    x = np.float16([0.1, 60000])
    nodes = [node("Mul", "x x", "square"), node("Cast", "square", "y", to=TensorProto.STRING)]
    (y,) = run_hilt(model(nodes, [declare("x", "float16")], [declare("y", object)]), {"x": x})
    assert decoded(y).tolist() == [f"{float(x[0] * x[0]):.8g}", "INF"]


def test_concatenation_broadcasts():
    inputs = [declare("a", object), declare("b", object)]
    proto = model([node("StringConcat", "a b", "y")], inputs, [declare("y", object)], opset=20)
    feeds = {"a": strings(TEXTS), "b": strings([[""], ["é"]])}
    assert_same(decoded(run_hilt(proto, feeds)[0]), run_reference(proto, feeds)[0])


@pytest.mark.parametrize("size", [3, 100])
def test_sparse_strings_are_empty_elsewhere(size):
    values = helper.make_tensor("w", TensorProto.STRING, [2], ["é".encode(), b"b"])
    sparse = helper.make_sparse_tensor(values, helper.make_tensor("", TensorProto.INT64, [2], [0, 2]), [size])
    proto = model([node("Constant", "", "y", sparse_value=sparse)], [], [declare("y", object)])
    assert decoded(run_hilt(proto, {})[0]).tolist() == ["é", "", "b", *[""] * (size - 3)]
