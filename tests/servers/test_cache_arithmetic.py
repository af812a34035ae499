import pytest

from tests.servers.cache_comparison import compare_all

pytestmark = pytest.mark.servers


def test_the_plan_s_range_holds_vllm_s_own_figure_and_a_familiar_architecture_is_within_2_percent():
    results = compare_all()
    assert len(results) > 60
    assert [name for name, result in results.items() if not result.is_in_range] == []
    off = [name for name, result in results.items() if result.is_familiar and abs(result.error or 0) > 0.02]
    # Its default configuration has no attention at all.
    assert off == ["granitemoehybrid"]
