"""Runs the fenced blocks of one Markdown page in order, in the current folder: python snippets.py PAGE.md

What follows the opening backticks says what is done with a block:

    LANG file=NAME   saved as NAME
    console          each `$ command` is run. Lines under it must equal its standard output or, if it fails,
                     its standard error. With no lines under it, it only has to succeed.
    python           run, in one namespace for the page
    output           must equal what the `python` block before it printed
    pycon            run as a doctest, in that namespace
    LANG skip        not run; nor is any other language, such as `sh` for commands that install or take long

In comparisons, `...` stands for any text, and all runs of white space are alike.
"""

import doctest
import io
import re
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from textwrap import dedent
from types import ModuleType

FENCE = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```$", re.MULTILINE)
LENIENT = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def compare(shown, printed, place):
    if not doctest.OutputChecker().check_output(shown, printed, LENIENT):
        sys.exit(f"{place} shows\n{shown}\nbut this was printed:\n{printed}")


def run_console(text, place):
    for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
        done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=120)
        if shown.strip():
            compare(shown, done.stderr if done.returncode else done.stdout, f"{place}: $ {command}")
        if done.returncode and not shown.replace("...", "").strip():
            sys.exit(f"{place}: $ {command}exits with {done.returncode}:\n{done.stderr}")


def run_page(page, namespace):
    content, printed = page.read_text("utf-8"), io.StringIO()
    for block in FENCE.finditer(content):
        language, *marks = block[2].split() or [""]
        text, line = dedent(block[3]), content.count("\n", 0, block.start()) + 1
        place = f"{page}, line {line}"
        if "skip" in marks:
            continue
        if marks and marks[0].startswith("file="):
            path = Path(marks[0].removeprefix("file="))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
        elif language == "console":
            run_console(text, place)
        elif language == "python":
            with redirect_stdout(io.StringIO()) as printed:
                exec(compile("\n" * line + text, page, "exec"), namespace)
        elif language == "output":
            compare(text, printed.getvalue(), place)
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), line)
            test.globs = namespace
            if doctest.DocTestRunner(optionflags=LENIENT).run(test, clear_globs=False).failed:
                sys.exit(f"{place} differs from what was printed.")


if __name__ == "__main__":
    # The page's code becomes the main module, as it is for a reader who types it in.
    runner, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    sys.path[0] = str(Path.cwd())
    run_page(Path(sys.argv[1]), vars(sys.modules["__main__"]))
