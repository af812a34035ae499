import pytest

from tests.llama_comparison import SETTINGS, SIZE, compare
from tests.machine.tiny import ARCHITECTURES, write_tiny


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kv_is_within_1_percent_and_weights_within_2_of_what_the_server_reports(tmp_path, architecture):
    model = write_tiny(tmp_path / "model.gguf", architecture, **SIZE)
    for settings in SETTINGS:
        result = compare(model, settings)
        assert result.need.kv.bytes == pytest.approx(result.reported.kv_bytes, rel=0.01), settings
        assert result.need.weights.bytes == pytest.approx(result.reported.weights_bytes, rel=0.02), settings
