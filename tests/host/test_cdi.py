import yaml

from hostagent.host.gpu import cdi
from tests.samples import codes


def test_devices_must_be_named_and_their_files_must_exist(tmp_path):
    library = tmp_path / "libcuda.so.580.1"
    library.touch()
    spec = {
        "kind": "nvidia.com/gpu",
        "devices": [{"name": "0"}],
        "containerEdits": {"mounts": [{"hostPath": str(library)}]},
    }
    (tmp_path / "nvidia.yaml").write_text(yaml.safe_dump(spec))
    assert codes(cdi.problems(["0"], [tmp_path])) == []
    assert codes(cdi.problems(["0", "1"], [tmp_path])) == ["gpu-device-missing"]
    library.unlink()
    (tmp_path / "other.json").write_text("{")
    assert codes(cdi.problems(["0"], [tmp_path])) == ["cdi-unreadable", "cdi-stale"]
