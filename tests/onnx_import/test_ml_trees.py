"""Seeded random ensembles against onnxruntime. Their weights add up exactly, in any order."""

import itertools

import numpy as np
import pytest
from ml_oracle import NUMBERS, TRANSFORMS, build, check, check_refused, labels
from onnx.numpy_helper import from_array
from onnx_oracle import INF, NAN, assert_same, load, run_hilt, run_onnxruntime, run_reference

import hilt
from hilt.errors import DeadlineExceededError, UnimplementedError

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
FEATURES = 5
# So few that features often equal the thresholds.
VALUES = [-INF, -2, -0.5, -0.0, 0.0, 1e-45, 0.5, 1, 2, 3, INF, NAN]


def samples(rows, dtype="float32", seed=0, values=VALUES):
    if np.dtype(dtype).kind == "i":
        values = range(-3, 5)
    return np.random.default_rng(seed).choice(values, (rows, FEATURES)).astype(dtype)


def ensemble(seed, role, voted, *, trees=11, modes=MODES, low=-8):
    """The attributes of random trees with shuffled ids. `voted(rng, tree)` gives a leaf's targets."""
    rng, nodes, votes = np.random.default_rng(seed), [], []

    def grow(tree, ids, depth):
        own = ids.pop()
        node = [tree, own, "LEAF", 0, 0.0, 0, 0, 0]
        nodes.append(node)
        if depth and rng.random() < 0.85:
            test = str(rng.choice(modes)), int(rng.integers(FEATURES)), rng.choice(VALUES), rng.integers(2)
            node[2:] = *test, grow(tree, ids, depth - 1), grow(tree, ids, depth - 1)
        else:
            votes.extend((tree, own, target, rng.integers(low, 9) / 128) for target in voted(rng, tree))
        return own

    for tree in range(trees):
        state, start, first_vote = rng.bit_generator.state, len(nodes), len(votes)
        grow(tree, list(range(64)), 5)
        count = len(nodes) - start
        # The same tree again, now that its size is known.
        del nodes[start:], votes[first_vote:]
        rng.bit_generator.state = state
        grow(tree, np.random.default_rng(tree).permutation(count).tolist(), 5)
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in names.split()]
    names += [f"{role}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return {name: np.array(column).tolist() for name, column in zip(names, columns, strict=True)}


def regressor(seed, targets=1, voted=None, **options):
    voted = voted or (lambda rng, tree: range(targets))
    return {"n_targets": targets, **ensemble(seed, "target", voted, **options)}


@pytest.mark.parametrize("modes", [*([mode] for mode in MODES), MODES], ids="+".join)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_mode(modes, dtype):
    for seed, opset in enumerate((1, 2, 3, 4)):
        attributes = regressor(seed, modes=modes)
        if seed == 0:
            del attributes["nodes_missing_value_tracks_true"]
        check("TreeEnsembleRegressor", samples(61, dtype, seed), opset=opset, **attributes)


LEAVES = {
    "all": None,
    "by tree": lambda rng, tree: [tree % 3],
    "few": lambda rng, tree: rng.permutation(3)[: int(rng.random() < 0.1)],
    "some": lambda rng, tree: rng.permutation(3)[: rng.integers(1, 4)],
    "repeated": lambda rng, tree: rng.integers(0, 3, 4),
}


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize("leaves", LEAVES)
@pytest.mark.parametrize("base", [{}, {"base_values": [0.5, -1.0, 2.0]}], ids=["plain", "based"])
def test_aggregates(aggregate, leaves, base):
    attributes = regressor(1, 3, LEAVES[leaves])
    check("TreeEnsembleRegressor", samples(43), aggregate_function=aggregate, **attributes, **base)


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_one_target_whose_leaves_have_no_vote_or_several(aggregate):
    attributes = regressor(2, 1, lambda rng, tree: [0] * rng.choice([0, 0, 0, 1, 2]), trees=3)
    # onnxruntime counts a leaf without a vote as a vote of 0, which only a sum cannot tell apart.
    if aggregate in ("MIN", "MAX"):
        attributes = regressor(2, 1, lambda rng, tree: [0] * rng.integers(1, 3))
    check(
        "TreeEnsembleRegressor", samples(43), aggregate_function=aggregate, base_values=[0.25], **attributes
    )


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 2, 4, 7])
def test_transforms(transform, targets):
    attributes = regressor(targets, targets, low=0, trees=3 if transform == "SOFTMAX_ZERO" else 7)
    check("TreeEnsembleRegressor", samples(50), post_transform=transform, ulps=64, **attributes)


@pytest.mark.parametrize("kind", [int, str])
@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("leaves", ["all", "by tree", "some"])
def test_many_classes(kind, dtype, leaves):
    # With two trees, many rows have ties.
    for trees, base in [(2, {}), (11, {"base_values": [0.0, 0.125, -0.125, 0.0]})]:
        attributes = ensemble(3, "class", LEAVES[leaves] or (lambda rng, tree: range(4)), trees=trees)
        classes = labels(kind, 4, "classlabels_int64s")
        check("TreeEnsembleClassifier", samples(70, dtype), **attributes, **classes, **base)


@pytest.mark.parametrize("voted", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("low", [0, -8], ids=["positive", "mixed"])
@pytest.mark.parametrize("transform", TRANSFORMS[:4])
def test_two_classes(voted, low, transform):
    attributes = ensemble(4, "class", lambda rng, tree: voted, low=low, trees=15)
    for kind, base in itertools.product(
        [int, str], [{}, {"base_values": [0.03125]}, {"base_values": [0.0625, -0.03125]}]
    ):
        classes = labels(kind, 2, "classlabels_int64s")
        check(
            "TreeEnsembleClassifier",
            samples(90),
            post_transform=transform,
            ulps=4,
            **attributes,
            **classes,
            **base,
        )


def test_rows_that_have_votes_for_only_one_of_two_classes():
    attributes = ensemble(1, "class", lambda rng, tree: [rng.integers(2)], trees=1)
    attributes |= labels(str, 2)
    check("TreeEnsembleClassifier", samples(90), post_transform="LOGISTIC", ulps=4, **attributes)
    check_refused(
        "TreeEnsembleClassifier",
        samples(90),
        post_transform="SOFTMAX",
        match="no vote",
        error=UnimplementedError,
        **attributes,
    )


def test_one_class():
    attributes = ensemble(6, "class", lambda rng, tree: [0])
    check("TreeEnsembleClassifier", samples(30), classlabels_int64s=[7], base_values=[0.125], **attributes)


def test_doubles_keep_their_precision():
    near = [1 - 1e-12, 1, 1 + 1e-12]
    attributes = regressor(7)
    thresholds = np.random.default_rng(0).choice(near, len(attributes.pop("nodes_values")))
    attributes["nodes_values_as_tensor"] = from_array(thresholds)
    attributes["target_weights_as_tensor"] = from_array(np.float64(attributes.pop("target_weights")))
    attributes["base_values_as_tensor"] = from_array(np.float64([0.1]))
    check("TreeEnsembleRegressor", samples(60, "float64", values=near), **attributes)


def test_a_row_has_one_result_whatever_it_comes_with():
    attributes = regressor(8, 2, trees=70)
    attributes["target_weights"] = [weight / 0.7 for weight in attributes["target_weights"]]
    x = samples(1003)
    proto, feeds = build("TreeEnsembleRegressor", x, shape=lambda x: None, **attributes)
    (expected,) = run_onnxruntime(proto, feeds)
    with hilt.Session(load(proto)) as sess:
        for count in (0, 1, 7, 8, 9, 15, 129, 1003):
            assert_same(sess.run("y", {"x0": x[:count]}), expected[:count])
        assert_same(sess.run("y", {"x0": x[5]}), expected[5:6])
        assert_same(sess.run("y", {"x0": x[::-2]}), expected[::-2])


def positional(seed, dtype, targets, members, modes=range(7), shared=False):
    """A random `TreeEnsemble` of 40 branches. Unless they are `shared`, each has one parent."""
    rng, count, leaves = np.random.default_rng(seed), 40, 50
    roots, links, free = list(range(0, count, 4)), {}, iter(range(leaves))

    def grow(node, size):
        if not size:
            return 1, next(free)
        first = int(rng.integers(size))
        links[node] = [grow(node + 1, first), grow(node + 1 + first, size - 1 - first)]
        return 0, node

    for root in roots:
        grow(root, 4)
    for node in range(count - 1) if shared else []:
        links[node][rng.integers(2)] = 0, int(rng.integers(node + 1, count))
    modes = rng.choice(modes, count).astype(np.uint8)
    sets = [[*rng.permutation(members)[: rng.integers(1, 6)], NAN] for mode in modes if mode == 6]
    attributes = {
        "n_targets": targets,
        "tree_roots": roots,
        "nodes_modes": from_array(modes),
        "nodes_featureids": rng.integers(0, FEATURES, count).tolist(),
        "nodes_splits": from_array(rng.choice(members, count).astype(dtype)),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, count).tolist(),
        "leaf_targetids": rng.integers(0, targets, leaves).tolist(),
        "leaf_weights": from_array((rng.integers(1, 9, leaves) / 128).astype(dtype)),
    }
    if sets:
        attributes["membership_values"] = from_array(np.concatenate(sets).astype(dtype))
    for (side, name), (field, kind) in itertools.product(
        enumerate(["true", "false"]), enumerate(["leafs", "nodeids"])
    ):
        attributes[f"nodes_{name}{kind}"] = [links[node][side][field] for node in range(count)]
    return attributes


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("aggregate", range(4))
@pytest.mark.parametrize("targets", [1, 3])
def test_the_newer_form(dtype, aggregate, targets):
    members = [33, 40, 41, 100, 1000, 77]
    for seed in range(5):
        x, attributes = (
            samples(45, dtype, seed, [*members, 35, NAN]),
            positional(seed, dtype, targets, members),
        )
        # onnxruntime computes every transform in float32.
        transform = seed if dtype == "float32" else 0
        check(
            "TreeEnsemble",
            x,
            opset=5,
            aggregate_function=aggregate,
            post_transform=transform,
            ulps=64 * bool(transform),
            **attributes,
        )


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_members_are_compared_exactly(dtype):
    members = [-1.5, 1, 1.5, 2, 100]  # onnx's evaluator takes a 0 for the end of a set.
    for seed in range(3):
        x = samples(45, dtype, seed, [*members, 1.25, 100.5, NAN])
        proto, feeds = build("TreeEnsemble", x, opset=5, **positional(seed, dtype, 2, members, [0, 6]))
        assert_same(run_hilt(proto, feeds)[0], run_reference(proto, feeds)[0])


def test_trees_may_share_nodes():
    for seed in range(3):
        attributes = positional(seed, "float32", 2, [-0.5, 0, 1], range(6), shared=True)
        proto, feeds = build("TreeEnsemble", samples(45), opset=5, **attributes)
        assert_same(run_hilt(proto, feeds)[0], run_reference(proto, feeds)[0])


STUMP = {
    "n_targets": 1,
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
}


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_modes": ["BRANCH_LT", "BRANCH_LT", "LEAF"]}, "cycle"),
        ({"nodes_truenodeids": [3, 0, 0]}, "no node 3"),
        ({"nodes_nodeids": [0, 1, 1]}, "twice"),
        ({"nodes_treeids": [0, 1, 0]}, "not listed together"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "no node mode"),
        ({"nodes_featureids": [-1, 0, 0]}, "out of range"),
        ({"nodes_featureids": [2**62, 0, 0]}, "but the input has 5"),
        ({"nodes_values": [0.5]}, "nodes_values must have 3"),
        ({"nodes_missing_value_tracks_true": [1]}, "must have 3"),
        ({"nodes_values_as_tensor": from_array(np.zeros(3))}, "both"),
        ({"target_ids": [0, 1]}, "out of range"),
        ({"target_nodeids": [1, 9]}, "no node 9"),
        ({"target_weights": [1.0]}, "must have 1"),
        ({"base_values": [1.0, 2.0]}, "base_values"),
        ({"n_targets": 0}, "n_targets"),
        ({"n_targets": 2**40}, "n_targets"),
    ],
    ids=str,
)
def test_damaged_trees(change, match):
    check_refused("TreeEnsembleRegressor", samples(2), match=match, **STUMP | change)


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"tree_roots": [40]}, "tree_roots"),
        ({"nodes_trueleafs": [0] * 40, "nodes_truenodeids": [3] * 40}, "cycle"),
        ({"nodes_trueleafs": [1] * 40, "nodes_truenodeids": [50] * 40}, "out of range"),
        ({"nodes_modes": from_array(np.full(40, 7, np.uint8))}, "nodes_modes"),
        ({"nodes_modes": from_array(np.full(40, 6, np.uint8))}, "no set"),
        ({"nodes_modes": from_array(np.zeros(40, np.uint8))}, "more sets"),
        ({"leaf_targetids": [2] * 50}, "leaf_targetids"),
    ],
)
def test_damaged_trees_of_the_newer_form(change, match):
    check_refused(
        "TreeEnsemble", samples(2), opset=5, match=match, **positional(0, "float32", 2, [1, 2]) | change
    )


@pytest.mark.parametrize(
    "change", [{"post_transform": "CUBE"}, {"aggregate_function": "MEDIAN"}, {"other": 1}]
)
def test_unknown_attributes(change):
    check_refused(
        "TreeEnsembleRegressor",
        samples(2),
        match=next(iter(change)),
        error=UnimplementedError,
        **STUMP | change,
    )


def test_the_input_has_one_or_two_axes():
    check_refused(
        "TreeEnsembleRegressor", np.zeros((2, 2, 2), np.float32), match="vector or a matrix", **STUMP
    )


def test_a_very_deep_tree_loads_and_its_run_can_be_stopped():
    depth = 100_000
    chain = {f"nodes_{side}nodeids": [*range(1, depth), 0] for side in ("true", "false")}
    chain |= {f"nodes_{side}leafs": [0] * (depth - 1) + [1] for side in ("true", "false")}
    proto, feeds = build(
        "TreeEnsemble",
        samples(300),
        opset=5,
        n_targets=1,
        tree_roots=[0] * depth,
        nodes_modes=from_array(np.zeros(depth, np.uint8)),
        nodes_featureids=[0] * depth,
        nodes_splits=from_array(np.zeros(depth, np.float32)),
        leaf_targetids=[0],
        leaf_weights=from_array(np.float32([1])),
        **chain,
    )
    with hilt.Session(load(proto)) as sess:
        for x in (feeds["x0"], feeds["x0"][:1]):
            with pytest.raises(DeadlineExceededError):
                sess.run("y", {"x0": x}, timeout=0.05)
