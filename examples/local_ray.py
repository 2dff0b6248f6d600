"""Start a Ray that stays on this machine, for the examples, tests and benchmarks.

By default Ray listens on every interface, and asks cloud metadata addresses which cloud it is on, even with
usage statistics off. With these settings Ray 2.61 does neither. Import this module before Ray, which reads
them as it loads.
"""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from assets import cache_dir

SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or a cluster not made by `ray.init` reports that they are off
    "RAY_ENABLE_AUTO_CONNECT": "0",
}
# Ray would save a token in the first temporary home, and a later Ray of this process would not find it.
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
OBJECT_STORE_BYTES = 200 * 2**20

if "ray" in sys.modules and not SETTINGS.items() <= os.environ.items():
    raise ImportError("import local_ray before Ray, or Ray will listen on every interface")
os.environ.update(SETTINGS)


@contextmanager
def private_home() -> Iterator[None]:
    """Give any Ray that starts in this block a temporary home, for its files and its settings."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Ray asks which cloud it is on only if this file is missing.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        places = {"HOME": home, "RAY_TMPDIR": home, "HILT_CACHE": str(cache_dir())}
        with mock.patch.dict(os.environ, SETTINGS | TOKEN | places):
            yield


@contextmanager
def local_ray(cpus: int | None = None) -> Iterator[None]:
    """Run a Ray of one node for the length of the block."""
    import ray

    with private_home():
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=cpus,
                object_store_memory=OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
            )
            yield
        finally:
            ray.shutdown(wait_for_processes=True)
