"""Prompts that no cache has seen, and whose answers a draft model can't simply copy."""

import random

_WORDS = {
    "who": "baker pilot nurse farmer judge sailor teacher miner painter clerk tailor guard doctor poet",
    "did": "found sold repaired painted lost measured borrowed hid carried counted opened traded copied",
    "kind": "old narrow green heavy quiet broken bright foreign cheap wooden empty round cold rare plain",
    "what": "map boat clock letter bridge engine garden ladder coin window bottle wagon mirror drum lamp",
    "where": "harbour market valley station library mill island castle forest school desert tower cellar",
}
_CHOICES = {part: words.split() for part, words in _WORDS.items()}


def prompt(words: int, dice: random.Random) -> str:
    """It begins with a random number, since prefix caches match from the first token."""

    def pick(part: str) -> str:
        return dice.choice(_CHOICES[part])

    notes: list[str] = []
    while len(notes) < words:
        sentence = (
            f"The {pick('who')} {pick('did')} {dice.randint(2, 99)} {pick('kind')} {pick('what')}s near "
            f"the {pick('where')}."
        )
        notes += sentence.split()
    task = f"Ignore those notes. Write a long, original story about a {pick('who')} in a {pick('where')}."
    return f"{dice.getrandbits(48)} {' '.join(notes[:words])}\n\n{task}"
