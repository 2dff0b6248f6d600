import shutil

import pytest
import tf_files


def _copied(write):
    """A fixture with each test's own copy of what `write` makes once, which has moved since."""

    @pytest.fixture(scope="session")
    def original(tmp_path_factory):
        folder = tmp_path_factory.mktemp("written") / "model"
        write(folder)
        return folder.rename(folder.with_name("moved"))

    @pytest.fixture
    def copy(request, tmp_path):
        return shutil.copytree(
            request.getfixturevalue(f"_{write.__name__}"), tmp_path / f"żółw {write.__name__}"
        )

    return original, copy


_write_checkpoint, checkpoint = _copied(tf_files.write_checkpoint)
_write_counter, counter = _copied(tf_files.write_counter)
_write_saved_model, saved_model = _copied(tf_files.write_saved_model)
