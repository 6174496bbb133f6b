"""Word lists, one module for each language. Most are regular expression sources that match lowercase text."""

import re


def compile_union(*patterns: str, flags: int = 0) -> re.Pattern[str]:
    """Compile a pattern that matches any of `patterns`. Earlier ones take precedence."""
    return re.compile("|".join(patterns), flags)
