"""The plan's KV cache against vLLM's own arithmetic, on the default configuration of each architecture."""

from tests.servers.cache_comparison import compare_all

if __name__ == "__main__":
    results = compare_all()
    errors = {name: result.error for name, result in results.items() if result.error is not None}
    print(f"A number for {len(errors)} of {len(results)}. None for:", *sorted(results.keys() - errors.keys()))
    off = {name: f"{error:+.1%}" for name, error in errors.items() if abs(error) > 0.02}
    print(f"Within 2% for {len(errors) - len(off)}. The others: {off}")
    print("Outside the stated range:", [name for name, result in results.items() if not result.is_in_range])
