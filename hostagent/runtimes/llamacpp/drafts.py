"""A profile's `draft` as `llama-server`'s speculative flags."""

from collections.abc import Iterator

from hostagent.config.folder import Mistake
from hostagent.config.profile import Draft
from hostagent.runtimes.flags import Flags, option

SPEC_TYPES = {
    "model": "draft-simple",
    "eagle3": "draft-eagle3",
    "mtp": "draft-mtp",
    "dflash": "draft-dflash",
    "dspark": "draft-dspark",
    "ngram": "ngram-simple",
}
METHODS = (*SPEC_TYPES, "ngram-mod", "ngram-cache", "ngram-map-k", "ngram-map-k4v")
# A repository may hold these beside the model, in files that begin with the method's name.
HEADS = ("eagle3", "mtp", "dflash", "dspark")


def spec_type(draft: Draft) -> str:
    return SPEC_TYPES.get(draft.method, draft.method)


def lengths(draft: Draft, features: tuple[str, ...]) -> list[str]:
    """The n-gram methods have flags of their own, and far longer drafts unless told."""
    if not draft.method.startswith("ngram"):
        flag = "--spec-draft-n-max" if "spec-draft-flags" in features else "--draft-max"
        return [flag, str(draft.token_count)]
    stem, tokens = f"--spec-{spec_type(draft)}", draft.tokens if "tokens" in draft.model_fields_set else None
    if draft.method == "ngram-mod":
        return option(f"{stem}-n-max", tokens) + option(f"{stem}-n-match", draft.lookup_max)
    return option(f"{stem}-size-m", tokens) + option(f"{stem}-size-n", draft.lookup_max)


def review(draft: Draft, given: Flags) -> Iterator[Mistake]:
    if draft.method != "model" and (flag := given.find("--spec-type")):
        message = "--spec-type is also set by draft.method."
        yield Mistake(("args", flag.position), "set-twice", message, "Keep one of them.")
    if draft.lookup_min:
        message = "llama-server looks up n-grams of one length."
        yield Mistake(("draft", "lookup_min"), "unsupported-key", message, "Give that length as lookup_max.")
    if draft.method == "ngram-cache" and (draft.lookup_max or "tokens" in draft.model_fields_set):
        message = "The method ngram-cache has no lengths to set."
        yield Mistake(("draft",), "unsupported-key", message, "Remove tokens and lookup_max.")
