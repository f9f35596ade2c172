import keras_hub
import pytest

from floodmark.frontends.keras import internals
from floodmark.frontends.tracing.patching import wrapped_here


def test_presets_fetch_their_files_through_one_function(tmp_path):
    def refuse(original, preset, path):
        raise PermissionError(path)

    with wrapped_here(internals.preset_files(), refuse), pytest.raises(PermissionError, match="config"):
        keras_hub.models.Backbone.from_preset(str(tmp_path))
