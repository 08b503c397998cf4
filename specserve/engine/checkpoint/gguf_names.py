"""Which files a GGUF model is, by their names."""

import re
from collections.abc import Iterable

SUFFIX = ".gguf"
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def parts(name: str) -> list[str]:
    """All the files of the model that this one belongs to, in order."""
    if not (match := _PART.search(name)):
        return [name]
    stem, count = name[: match.start()], match[1]
    return [f"{stem}-{index:05}-of-{count}{SUFFIX}" for index in range(1, int(count) + 1)]


def matching(names: Iterable[str], tag: str) -> list[str]:
    """The first file of each model whose name ends with the tag, or else has it as a word."""
    firsts = sorted({parts(n)[0] for n in names if n.endswith(SUFFIX) and "mmproj" not in n})
    word = rf"(^|[-./_]){re.escape(tag.removesuffix(SUFFIX))}"
    for pattern in (rf"{word}\.gguf$", rf"{word}[-./]"):
        found = [n for n in firsts if re.search(pattern, _PART.sub(SUFFIX, n), re.IGNORECASE)]
        if found:
            return found
    return []


def choose(names: Iterable[str], tag: str) -> list[str]:
    names = [*names]
    if len(found := matching(names, tag)) != 1:
        listed = ", ".join(found or sorted(n for n in names if n.endswith(SUFFIX))) or "none"
        raise FileNotFoundError(f"{len(found)} of its GGUF files match {tag}; it has {listed}")
    return parts(found[0])
