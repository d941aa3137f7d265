"""The generated parts of a page, which lie between two comments."""

import re


def with_generated(text: str, part: str, body: str) -> str:
    pattern = re.compile(rf"(<!-- {part}, generated.*?-->\n).*?(<!-- end -->)", re.DOTALL)
    text, count = pattern.subn(lambda found: f"{found[1]}\n{body}\n\n{found[2]}", text)
    if count != 1:
        raise SystemExit(f"The page must have one generated part named {part}")
    return text
