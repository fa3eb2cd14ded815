"""Checks that each target declares exactly the outside libraries that its files include.

Usage: check_deps.py TARGETS.xml, from `bazel query --output=xml`.

The offline stand-ins expose all of a library's headers through each target. The registry's modules
do not, so a missing dependency would break only other people's builds.
"""

import re
import sys
from pathlib import Path
from xml.etree import ElementTree

# Where a header's target is not named after it.
ABSEIL = {"flags/usage_config": "flags:config", "time/clock": "time:time"}
OTHERS = {
    "benchmark/": "@google_benchmark//:benchmark",
    "dlpack/": "@dlpack//:dlpack",
    "gmock/": "@googletest//:gtest",
    "gtest/": "@googletest//:gtest",
    "hwy/contrib/math/": "@highway//:math",
    "hwy/": "@highway//:hwy",
    "nlohmann/": "@nlohmann_json//:json",
}


def provider(header: str) -> str | None:
    if not header.startswith("absl/"):
        return next((label for start, label in OTHERS.items() if header.startswith(start)), None)
    name = header.removeprefix("absl/").removesuffix(".h")
    if name.startswith("strings/") and name != "strings/str_format":
        name = "strings/strings"
    return "@abseil-cpp//absl/" + ABSEIL.get(name, name.replace("/", ":"))


def labels(rule: ElementTree.Element, *attributes: str) -> set[str]:
    lists = [item for item in rule if item.get("name") in attributes]
    return {label.attrib["value"] for item in lists for label in item.iter("label")}


def main(targets: str) -> int:
    repositories = ("@abseil-cpp//", *(label.split(":")[0] for label in OTHERS.values()))
    problems, rules = [], ElementTree.parse(targets).findall("rule")
    for rule in rules:
        own = labels(rule, "srcs", "hdrs", "textual_hdrs")
        files = [Path(label.removeprefix("//").replace(":", "/")) for label in own]
        text = "".join(file.read_text() for file in files if file.is_file())
        needed = set(filter(None, map(provider, re.findall(r'#include "(.*)"', text))))
        declared = {label for label in labels(rule, "deps") if label.startswith(repositories)}
        problems += [f"{rule.get('name')} lacks {label}" for label in sorted(needed - declared)]
        problems += [
            f"{rule.get('name')} does not use {label}" for label in sorted(declared - needed)
        ]
    print(*problems, f"dependencies: {len(problems)} problems in {len(rules)} targets", sep="\n")
    return 1 if problems or not rules else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
