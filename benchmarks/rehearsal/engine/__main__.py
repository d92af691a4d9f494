"""What vLLM chooses on a card, and what would fail in the engine there. It needs a C compiler, and no GPU.

    python -m benchmarks.rehearsal.engine h100
    python -m benchmarks.rehearsal.engine a100 --families llama qwen3_5_text

vLLM's own GPU code runs with our arguments on torch's meta device, from the start through two syncs, rollouts
and sleeps. No kernel is compiled or run, so nothing is said of numbers or speed.
"""

import argparse
import sys

from benchmarks.rehearsal.engine.cuda import CARDS
from benchmarks.rehearsal.engine.play import Rehearsal
from benchmarks.rehearsal.engine.scenes import scenes_of
from models.families import FAMILIES


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES), metavar="FAMILY")
    options = parser.parse_args()
    rehearsal, faults = Rehearsal(options.card), 0
    for scene in scenes_of(options.card, options.families):
        outcome = rehearsal.play(scene)
        chosen = ", ".join(f"{name} {value}" for name, value in outcome.chosen.items())
        print(f"{scene}: {f'refused: {outcome.refusal}' if outcome.refusal else chosen}", flush=True)
        for finding in outcome.findings:
            print(f"  FAULT: {finding}", flush=True)
        faults += len(outcome.findings)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
