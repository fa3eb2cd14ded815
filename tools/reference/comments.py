"""Doxygen's input filter: makes a header's `//` comments verbatim documentation, line for line."""

import re
import sys
from pathlib import Path


def block(match: re.Match[str]) -> str:
    text = re.sub(r"(?m)^ *// ?", "", match[0].rstrip())
    if match.start() == 0:
        return f"/** \\file\n\\verbatim {text} \\endverbatim */"
    return f"/** \\verbatim {text} \\endverbatim */\n"


def convert(source: str) -> str:
    source = re.sub(r"  // (NOLINT|IWYU|namespace|KEEL_\w+_H_).*", "", source)
    parts = r"(?m)(?:^ *//.*\n)+|  // (.*)"
    return re.sub(
        parts, lambda m: f" /**< \\verbatim {m[1]} \\endverbatim */" if m[1] else block(m), source
    )


if __name__ == "__main__":
    sys.stdout.write(convert(Path(sys.argv[1]).read_text()))
