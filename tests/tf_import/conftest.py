import shutil

import pytest
import tf_files


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Saved models that have moved since. By its scope, this comes before any fixture opens a graph."""
    folder = tmp_path_factory.mktemp("written")
    for write in tf_files.write_checkpoint, tf_files.write_counter, tf_files.write_saved_model:
        write(folder / write.__name__)
    return folder.rename(folder.with_name(f"moved {folder.name}"))


def _own_copy(name):
    @pytest.fixture
    def copy(written, tmp_path):
        return shutil.copytree(written / f"write_{name}", tmp_path / f"żółw {name}")

    return copy


checkpoint, counter, saved_model = map(_own_copy, ["checkpoint", "counter", "saved_model"])
