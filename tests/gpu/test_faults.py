"""What goes wrong with a GPU is a typed error."""

import numpy as np
import pytest
from cpu_oracle import python

import hilt
from hilt.errors import DeadlineExceededError, ResourceExhaustedError, UnavailableError


def test_a_missing_index_says_what_there_is(device):
    with pytest.raises(UnavailableError, match=r"(?i):99.*(adapters are|driver shows)"):
        hilt.Session(hilt.Graph(), device=device.split(":")[0] + ":99")


def test_a_tensor_that_cannot_fit_leaves_the_session_usable(sess):
    size = hilt.placeholder(hilt.int64, [])
    counted = hilt.cast(hilt.fill([size], 1.5), hilt.int32)
    with pytest.raises(ResourceExhaustedError, match="bytes"):
        sess.run(hilt.keep(counted), {size: 1 << 40})
    np.testing.assert_array_equal(sess.run(counted, {size: 100}), np.ones(100))


def test_a_timeout_stops_a_loop(sess):
    x = hilt.placeholder(hilt.float32)
    endless = hilt.while_loop(lambda x: hilt.reduce_sum(x) > 0, lambda x: [x + 1], [x])
    with pytest.raises(DeadlineExceededError):
        sess.run(endless, {x: np.ones(100)}, timeout=0.5)
    assert sess.run(x + 1, {x: 1}) == 2


def test_a_forked_child_gets_an_error_and_its_parent_goes_on(device):
    program = f"""
        import os, sys, numpy as np, hilt
        with hilt.Graph().as_default() as graph:
            x = hilt.placeholder(hilt.float32)
            y = x + 1
        sess = hilt.Session(graph, device="{device}")
        handle = sess.run(hilt.keep(y), {{x: np.ones(3)}})
        if os.fork() == 0:
            anew = lambda: hilt.Session(graph, device="{device}")
            for use in [handle.numpy, lambda: sess.run(y, {{x: handle}}), anew]:
                try:
                    use()
                except hilt.errors.FailedPreconditionError as error:
                    print("spawn" in str(error))
            sess.close()
            print(hilt.Session(graph).run(y, {{x: 1}}), flush=True)
            os._exit(0)
        print(os.wait()[1], sess.run(y, {{x: handle}}))
    """
    assert python(program) == ["True"] * 3 + ["2.0", "0 [3. 3. 3.]"]


def test_the_process_may_end_with_work_and_tensors_on_the_device(device):
    program = f"""
        import hilt
        with hilt.device("{device}"):
            x = hilt.ones([300, 300])
            kept = [x @ x for _ in range(5)]
        print("queued")
    """
    assert python(program) == ["queued"]


def test_importing_hilt_loads_no_driver():
    program = """
        import hilt, psutil
        hilt.constant(1) + 1
        paths = [mapped.path for mapped in psutil.Process().memory_maps()]
        print([path for path in paths if "vulkan" in path or "libcu" in path])
    """
    assert python(program) == ["[]"]
