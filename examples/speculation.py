"""Times answers with and without speculation, in turns, and checks that they are the same.

usage: python examples/speculation.py [MODEL [REPETITIONS]]
"""

import inspect
import statistics
import sys
import textwrap

import fatsimd

PASSAGE = (
    "The lighthouse keeper climbed the one hundred and twelve steps every evening, an hour before sunset. "
    "He cleaned the lens with a soft cloth, trimmed the wick, and wrote the wind and the weather in a green "
    "book. On clear nights the beam reached ships twenty miles away, and in fog he rang a bronze bell until "
    "his arm ached. Nobody in the village remembered a wreck during his forty years."
)
CODE = inspect.getsource(textwrap.indent)
TASKS = {
    "quote a passage": f"Repeat this text exactly:\n\n{PASSAGE}",
    "edit code": f"Rename `text` to `source` in this function:\n\n```python\n{CODE}```",
    "free text": "Why is the sky blue? Explain in detail.",
}


def main() -> None:
    model = fatsimd.load(*sys.argv[1:2])
    repetitions = int(sys.argv[2]) if sys.argv[2:] else 5
    for name, task in TASKS.items():
        speeds: dict[bool, list[float]] = {False: [], True: []}
        texts = set()
        for speculate in [False, True] * repetitions:
            out = model.chat([{"role": "user", "content": task}], 128, speculate=speculate)
            counts = out.receipt["generation"]
            speeds[speculate].append(counts["tokens_per_second"])
            texts.add(out.text)
        plain, drafting = map(statistics.median, speeds.values())
        print(
            f"{name}: {plain:.0f} tokens/s without and {drafting:.0f} with, {drafting / plain:.2f} times; "
            f"{counts['right_guesses']} of {counts['guessed_tokens']} draft tokens were accepted; "
            + ("the same text" if len(texts) == 1 else "DIFFERENT TEXTS")
        )


if __name__ == "__main__":
    main()
