"""The examples of the README and of docs/, each page's in order and in a directory of its own.

Commands that block or need a broker or an alert (`run`, `serve`, `ack`, a cluster) are parsed but not run.
A `console` block must print what it shows, where "…" stands for any text.
"""

import json
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing

import pytest
import typer

from coverage_engine import Policy
from coverage_engine.cli.app import app
from tests.helpers.api_client import TOKEN, ApiClient, replay_nordic
from tests.helpers.cli import run_cli
from tests.helpers.workspace import ROOT, Workspace

PAGES = [ROOT / "README.md", ROOT / "config" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
COMMANDS = typer.main.get_command(app).commands
MAKEFILE = (ROOT / "Makefile").read_text()
PARSE_ONLY_COMMANDS = ("run", "serve", "ack")
# Defaults for the keys that a policy fragment omits.
POLICY = """
policy = { id = "example", version = 1 }
contract = [{ id = "c", kind = "cadence", window = "1h", allowed_lateness = "1h" }]
"""

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


class CodeBlockRunner:
    """Runs the code blocks of a page. It has one method for each block language."""

    def __init__(self, directory):
        self._workspace, self._status = Workspace(directory), 0

    def run_sh_block(self, block):
        for line in block.replace("\\\n", "").splitlines():
            self._run_command(line)
            assert self._status == 0, line

    def run_console_block(self, block):
        for line, expected_output in re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*)", block, re.M):
            assert self._status == 0 or line == "echo $?"
            output = self._run_command(line)
            assert re.search(
                ".*".join(map(re.escape, _normalize_whitespace(expected_output).split("…"))),
                _normalize_whitespace(output),
            ), output
        assert self._status == 0

    def run_python_block(self, block):
        exec(block, {})

    def run_toml_block(self, block):
        Policy.model_validate(tomllib.loads(POLICY) | tomllib.loads(block))

    def run_json_block(self, block):
        json.loads(block)

    def run_sql_block(self, block):
        with closing(sqlite3.connect(replay_nordic(self._workspace).ledger)) as ledger:
            assert ledger.execute(block).fetchall()

    def _run_command(self, line):
        """Run the shell command `line`, and return its output."""
        status, self._status = self._status, 0
        match shlex.split(re.sub(r"^([A-Z_]+=\S+ )+", "", line).replace("$COVERAGE_TOKEN", TOKEN), comments=True):
            case ["coverage-engine", name, *arguments] if name in PARSE_ONLY_COMMANDS:
                COMMANDS[name].make_context(name, arguments)
            case ["coverage-engine", *arguments]:
                result = run_cli(*arguments)
                self._status = result.returncode
                return result.stdout + result.stderr
            case ["echo", "$?"]:
                return str(status)
            case ["make", "demo"]:
                for arguments in re.findall(r"^\t@\$\(ENGINE\) (.*)", MAKEFILE, re.M):
                    self.run_sh_block(f"coverage-engine {arguments}")
            case ["make", target, *_]:
                assert f"\n{target}:" in MAKEFILE
            case ["curl", *arguments]:
                self._send_request(arguments)
            case ["python", "-m", "bytewax.run", _] as words:
                subprocess.run([sys.executable, *words[1:]], check=True)
            case ["python", "-m", module, *_] if module != "bytewax.run":
                assert (ROOT / f"{module.replace('.', '/')}.py").exists()
            case ["python", "-m", "bytewax.run", flow, *_]:
                assert "def flow(" in (ROOT / f"{flow.split(':')[0].replace('.', '/')}.py").read_text()
            case ["sed", *_]:
                subprocess.run(line, shell=True, check=True)
            case words:
                assert words == ["source", ".venv/bin/activate"], f"This test cannot run: {line}"
        return ""

    def _send_request(self, arguments):
        options = list(zip(arguments, [*arguments[1:], None], strict=True))
        (url,) = (word for word in arguments if word.startswith("http://"))
        headers, body = dict(value.split(": ") for name, value in options if name == "-H"), dict(options).get("-d")
        self._workspace.ledger = "coverage.db"
        response = ApiClient(self._workspace).client.request(
            "POST" if body else "GET", url, headers=headers, content=body
        )
        assert response.is_success and response.json().get("items", True), response.text


def _normalize_whitespace(text):
    """Return `text` without table rules and padding."""
    return " ".join(text.replace("─", "").split())


def _read_prose(page):
    return CODE_BLOCK.sub("", page.read_text())


@for_each_page
def test_code_blocks_run(page, tmp_path, monkeypatch):
    for directory in ("config", "flows"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COVERAGE_LEDGER", raising=False)
    runner = CodeBlockRunner(tmp_path)
    if page.name == "publishing.md":
        runner.run_sh_block("coverage-engine replay config/pages/policy.toml")  # instead of its worker
    for language, block in CODE_BLOCK.findall(page.read_text()):
        if language not in ("", "text", "postgresql"):  # services/test_postgres.py runs the last
            getattr(runner, f"run_{language}_block")(block)


def test_readme_history_matches_command_output(workspace):
    (history_block,) = (block for language, block in CODE_BLOCK.findall(PAGES[0].read_text()) if not language)
    assert _normalize_whitespace(history_block) in _normalize_whitespace(
        replay_nordic(workspace).run_cli("history").stdout
    )


@for_each_page
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", _read_prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], path


def test_all_pages_and_commands_are_listed():
    readme, commands = PAGES[0].read_text(), (ROOT / "docs" / "commands.md").read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme] == []
    assert [name for name in COMMANDS if not re.search(rf"^\|[^|]*`{name}[ `]", commands, re.M)] == []


def test_documented_options_exist():
    known = {option for command in COMMANDS.values() for parameter in command.params for option in parameter.opts}
    pages = (page for page in PAGES if page.name != "benchmark.md")  # it has programs of its own
    named = {
        option
        for page in pages
        for option in re.findall(rf"`(?:(?:{'|'.join(COMMANDS)}) [^`]*?)?(--[a-z-]+)", _read_prose(page))
    }
    assert named and named - known == set()
