"""The raw results, one JSON line for each set and method. Run this module to print them as Markdown."""

import json
from pathlib import Path
from statistics import mean

PATH = Path(__file__).with_name("results.jsonl")

# Test error in percent from Memisevic's slides: the gated softmax (the better form, if both are given), the RBF SVM.
SLIDES = {
    "mnist": (1.74, 1.40),
    "rectangles": (0.564, 2.15),
    "rectangles-images": (24.81, 24.04),
    "convex": (17.08, 19.13),
    "rotated": (12.75, 11.11),
    "background-random": (10.48, 14.58),
    "background-image": (23.65, 22.61),
    "rotated-background": (55.82, 55.18),
}


def read():
    """Return {(set, method): record}."""
    records = map(json.loads, PATH.read_text().splitlines()) if PATH.exists() else []
    return {(record["set"], record["method"]): record for record in records}


def save(name, method, test_errors, **details):
    """Record one test error for each seed, in place of any earlier record of this set and method."""
    print(name, method, test_errors, details, flush=True)
    records = read() | {(name, method): {"set": name, "method": method, "test_errors": test_errors, **details}}
    PATH.write_text("".join(json.dumps(records[key]) + "\n" for key in sorted(records)))


def main():
    records = read()

    def cell(name, method):
        errors = records.get((name, method), {}).get("test_errors", [])
        spread = f" ({min(errors):.2f} to {max(errors):.2f})" if len(errors) > 1 else ""
        return f"{mean(errors):.2f}{spread}" if errors else ""

    def gap(name):
        forms = [records[name, form] for form in ("full", "factored") if (name, form) in records]
        chosen = min(forms, key=lambda record: min(error for _, error in record["tried"]))
        return f"{mean(chosen['test_errors']) - records[name, 'svm']['test_errors'][0]:+.2f}"

    def table(header, rows):
        lines = [header, ["---"] * len(header), *rows]
        print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n")

    table(
        ["Set", "Logistic", "RBF SVM", "Gated, full", "Gated, factored", "Gap", "Slides: gated / SVM", "Slides: gap"],
        [
            [
                name,
                *(cell(name, method) for method in ("logistic", "svm", "full", "factored")),
                gap(name),
                f"{gated} / {svm:.2f}",
                f"{gated - svm:+.2f}",
            ]
            for name, (gated, svm) in SLIDES.items()
        ],
    )
    timed = {method: record["seconds"] for (_, method), record in records.items() if "seconds" in record}
    table(
        ["MNIST", "Seconds", "Test error"],
        [[method, f"{mean(seconds):.0f}", cell("mnist", method)] for method, seconds in timed.items()],
    )
    frozen = [name for name, method in records if method == "linear"]
    table(["Set", "Linear", "Gated"], [[name, cell(name, "linear"), cell(name, "gated")] for name in frozen])


if __name__ == "__main__":
    main()
