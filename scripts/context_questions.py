"""Write sample data for recipes/context-distillation.yaml: questions on made-up fact sheets.

    python scripts/context_questions.py FOLDER

`questions.jsonl` and `held-out.jsonl` ask about the same facts in different words.
"""

import json
import sys
from pathlib import Path

FACTS = ("colour", "home port", "cargo", "year of launch")
SHIPS = {
    "Marlin": ("green", "Bergen", "timber", "1987"),
    "Juniper": ("yellow", "Lisbon", "salt", "2004"),
    "Comet": ("black", "Osaka", "copper", "1962"),
    "Heron": ("purple", "Dublin", "wool", "2015"),
}
WORDINGS = {
    "questions": (
        "What is the {fact} of the ship {ship}?",
        "Tell me the {fact} of the ship {ship}.",
        "Ship: {ship}. State its {fact}.",
        "I need to know the ship {ship}'s {fact}.",
        "Do you know the {fact} of the {ship}?",
        "Look up the {fact} for the vessel {ship}.",
    ),
    "held-out": (
        "Could you remind me which {fact} the {ship} has?",
        "About that boat called {ship}: its {fact}, please.",
    ),
}


def rows(wordings: tuple[str, ...]) -> list[dict[str, str]]:
    made = []
    for ship, values in SHIPS.items():
        sentences = {
            fact: f"The {fact} of the ship {ship} is {value}." for fact, value in zip(FACTS, values, strict=True)
        }
        sheet = {"context": "Answer from these facts. " + " ".join(sentences.values()), "context_id": ship}
        for fact, sentence in sentences.items():
            made += [sheet | {"prompt": text.format(fact=fact, ship=ship), "completion": sentence} for text in wordings]
    return made


if __name__ == "__main__":
    for name, wordings in WORDINGS.items():
        (Path(sys.argv[1]) / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(wordings)))
