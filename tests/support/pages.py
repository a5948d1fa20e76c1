"""The examples in the docs."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def examples_of(page):
    """The Python code under each second-level heading of a page."""
    examples = {}
    for section in (DOCS / page).read_text().split("\n## "):
        if blocks := re.findall(r"(?ms)^```python\n(.*?)^```", section):
            examples[section.partition("\n")[0].strip("`")] = "\n".join(blocks)
    return examples


def run_examples(page, *headings):
    """Run these sections as one program, and return its variables."""
    examples = examples_of(page)
    variables = {}
    for heading in headings:
        exec(compile(examples[heading], f"{page}, {heading}", "exec"), variables)
    return variables
