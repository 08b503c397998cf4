"""specserve beside llama.cpp and transformers, timed at the client, on the default pair.

Each scenario starts fresh servers. They take turns, prompt by prompt, so that a slow spell of the
machine hits all alike.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import systems
from benchmarks.workload import Workload, chat, tokenizer
from specserve_cli.measure import summarise
from specserve_cli.report import plot_speeds

GREEDY = {"max_tokens": 128, "temperature": 0}
SAMPLED = {"max_tokens": 128, "temperature": 0.8, "top_p": 0.9, "seed": 1}
RATE, TOTAL = "decode_tokens_per_second", "total_tokens_per_second"
PLAIN = "--spec-type none"


def drafting(count, confidence, kinds="draft-simple"):
    return f"--spec-type {kinds} --spec-draft-n-max {count} --spec-draft-p-min {confidence}"


def take_turns(runners, prompts, options):
    runs = {name: [] for name in runners}
    order = list(runners)
    for _, prompt in prompts:
        for name in order:
            runs[name].append(runners[name](prompt, **options))
        order.reverse()  # whoever goes first meets cold memory
    return runs


def rates(runs):
    return {name: summarise(timed)[RATE] for name, timed in runs.items()}


def at_once(run, prompts, clients, options):
    with ThreadPoolExecutor(clients) as pool:
        return summarise(list(pool.map(lambda prompt: run(prompt, **options), prompts)))


class Comparison:
    def __init__(self, workload, llama_cpp, per_category, results):
        self._workload, self._folder, self._results = workload, llama_cpp, results
        self._prompts = workload.reporting(per_category)

    def sweep(self):
        """llama.cpp's draft settings, each as a multiple of its plain decoding just after."""
        prompts = [entry for entry in self._workload.tuning() if len(entry[1]) < 200][::2]
        grid = [(3, 0), (5, 0.5), (7, 0.4), (7, 0.6), (12, 0.5), (12, 0.7)]
        lookup = " --spec-ngram-simple-size-n 5 --spec-ngram-simple-size-m 7"
        candidates = [drafting(*entry) for entry in grid]
        candidates.append(drafting(7, 0.5, "ngram-simple,draft-simple") + lookup)
        sampled = [
            drafting(*entry) + " --spec-draft-sampling probabilistic"
            for entry in (grid[0], grid[2])
        ]
        sampled += [drafting(3, 0), drafting(7, 0.6)]
        speedups = {"greedy": {}, "sampled": {}}
        with self._llama_cpp(PLAIN) as plain:
            for kind, options, grid in (
                ("greedy", GREEDY, candidates),
                ("sampled", SAMPLED, sampled),
            ):
                for settings in grid:
                    with self._llama_cpp(settings) as run:
                        runs = take_turns({"draft": run}, prompts, options | {"max_tokens": 96})
                    runs |= take_turns({"plain": plain}, prompts[:2], options | {"max_tokens": 32})
                    speedups[kind][settings] = rates(runs)["draft"] / rates(runs)["plain"]
        return speedups

    def greedy(self):
        return self._one_request("greedy", GREEDY)

    def sampled(self):
        return self._one_request("sampled", SAMPLED)

    def clients(self):
        """8 clients and 16 requests; prompts count in the time."""
        prompts, totals = self._workload.short(16), {}
        with systems.specserve() as ours:
            totals["specserve"] = at_once(ours, prompts, 8, GREEDY)[TOTAL]
        for name, settings in (("llama.cpp", self._best("greedy")), ("llama.cpp plain", PLAIN)):
            with self._llama_cpp(settings, slots=8) as run:
                totals[name] = at_once(run, prompts, 8, GREEDY)[TOTAL]
        return totals

    def first_token(self):
        """Median milliseconds. llama.cpp runs with no draft, which is its fastest here."""
        answer = tokenizer().decode(self._workload.short(1)[0][-20:], skip_special_tokens=True)
        documents = [self._workload.document(index, 1000) for index in range(3)]
        groups = {
            "short": self._workload.short(9),
            "1000 tokens": [chat(text) for text in documents],
            "second turn": [
                chat(text, answer, "Now say it in one sentence.") for text in documents
            ],
        }
        times = {}
        with systems.specserve() as ours, self._llama_cpp(PLAIN) as theirs:
            for group, prompts in groups.items():
                runners = {"specserve": ours, "llama.cpp": theirs}
                runs = take_turns(runners, enumerate(prompts), GREEDY | {"max_tokens": 2})
                times[group] = {
                    name: statistics.median(1000 * (run.first - run.started) for run in timed)
                    for name, timed in runs.items()
                }
        return times

    def transformers(self):
        prompts, result = [entry for entry in self._prompts if len(entry[1]) < 200][::3], {}
        with systems.specserve() as ours:
            for dtype, assisted in (
                ("bfloat16", False),
                ("bfloat16", True),
                ("float32", False),
                ("float32", True),
            ):
                name = f"{dtype}{' assisted' if assisted else ''}"
                with systems.transformers_generate(dtype, assisted) as theirs:
                    runs = take_turns({name: theirs}, prompts, GREEDY | {"max_tokens": 64})
                result |= rates(runs)
            result |= rates(take_turns({"specserve": ours}, prompts, GREEDY | {"max_tokens": 64}))
        return result

    def _one_request(self, kind, options):
        with (
            systems.specserve() as ours,
            self._llama_cpp(self._best(kind)) as theirs,
            self._llama_cpp(PLAIN) as their_plain,
        ):
            runners = {"specserve": ours, "llama.cpp": theirs}
            if kind == "greedy":
                runners |= {"specserve plain": ours.plain, "llama.cpp plain": their_plain}
            runs = take_turns(runners, self._prompts, options)
        by_category = {
            name: {
                category: summarise(
                    [t for (c, _), t in zip(self._prompts, timed, strict=True) if c == category]
                )[RATE]
                for category, _ in self._prompts
            }
            for name, timed in runs.items()
        }
        return {
            "rates": rates(runs),
            "specserve": summarise(runs["specserve"]),
            "by_category": by_category,
        }

    def _best(self, kind):
        speedups = self._results["sweep"][kind]
        return max(speedups, key=speedups.get)

    def _llama_cpp(self, settings, slots=1):
        return systems.llama_cpp(self._folder, settings, slots)


def main():
    scenarios = ["sweep", "greedy", "sampled", "clients", "first_token", "transformers"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--results", type=Path, required=True, help="JSON; updated as runs finish")
    parser.add_argument("--only", nargs="+", choices=scenarios, default=scenarios)
    parser.add_argument("--per-category", type=int, default=1)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()

    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    workload = Workload(arguments.questions)
    comparison = Comparison(workload, arguments.llama_cpp, arguments.per_category, results)
    for name in arguments.only:
        started = time.monotonic()
        results[name] = getattr(comparison, name)()
        arguments.results.write_text(json.dumps(results, indent=2))
        shown = {key: value for key, value in results[name].items() if key != "by_category"}
        print(
            f"{name} ({time.monotonic() - started:.0f} s):", json.dumps(shown, indent=2), flush=True
        )
    if arguments.plot:
        with arguments.plot.open("wb") as file:
            plot_speeds(results["greedy"]["by_category"], file)


if __name__ == "__main__":
    main()
