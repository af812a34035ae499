"""The plan's figures against published vLLM logs, beside the rule of weights × 1.2."""

import tempfile
from pathlib import Path
from statistics import median

from tests.vllm_comparison import compare_all

COLUMNS = {"kv_error": "KV", "weights_error": "weights", "whole_error": "whole", "rule_error": "× 1.2"}
AIMS = {"kv_error": 0.01, "weights_error": 0.02, "whole_error": 0.05, "rule_error": 0.05}


def main():
    with tempfile.TemporaryDirectory() as folder:
        results = compare_all(Path(folder))
    print(f"{'model':22}{'vLLM':8}{'started':9}{'fits':7}", *(f"{title:>8}" for title in COLUMNS.values()))
    for result in results:
        setup = result.start["setup"]
        errors = (getattr(result, column) for column in COLUMNS)
        print(
            f"{setup['model'] or '(unknown)':22}{setup['vllm']:8}"
            f"{'failed' not in result.start!s:9}{result.fits!s:7}",
            *(f"{'-':>8}" if error is None else f"{error:+8.1%}" for error in errors),
        )
    for column, title in COLUMNS.items():
        errors = [abs(error) for result in results if (error := getattr(result, column)) is not None]
        within = sum(error <= AIMS[column] for error in errors)
        print(
            f"{title}: median {median(errors):.1%}, worst {max(errors):.1%}, "
            f"{within} of {len(errors)} within {AIMS[column]:.0%}"
        )
    ranges = [result.is_in_range for result in results if result.is_in_range is not None]
    print(f"The logged whole is inside the stated range for {sum(ranges)} of {len(ranges)}.")


if __name__ == "__main__":
    main()
