"""What the doctor has found, and how that is printed."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from msgspec import Struct, field

from aiocoll_transports.protocol.observe.wording import name_ranks, printable

Severity = Literal["warning", "error"]


class Problem(Struct):
    severity: Severity
    """An error stops jobs. With a warning they run, but may be slow or lack something."""
    text: str
    fix: str = field(name="mend")

    @classmethod
    def worded(cls, severity: Severity, message: object, otherwise: str = "") -> Self:
        """From one of aiocoll's own messages, which give the fix after a semicolon."""
        text, _, fix = str(message).partition("; ")
        return cls(severity, text, fix or otherwise)


class Finding(Struct):
    topic: str
    summary: str
    facts: dict[str, Any] = {}
    problems: list[Problem] = []


class Host(Struct):
    name: str
    ranks: list[int]
    findings: list[Finding]


class Report(Struct):
    hosts: list[Host]
    tests: list[Finding] = []

    def count(self, severity: Severity) -> int:
        findings = [finding for host in self.hosts for finding in host.findings] + self.tests
        return sum(problem.severity == severity for finding in findings for problem in finding.problems)

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        for host in self.hosts:
            yield from _section(host.name + f", {name_ranks(host.ranks)}" * bool(host.ranks), host.findings)
        if self.tests:
            yield from _section("Tests", self.tests)
        errors, warnings = self.count("error"), self.count("warning")
        yield f"{errors} error{'s' * (errors != 1)}, {warnings} warning{'s' * (warnings != 1)}"


def _section(title: str, findings: list[Finding]) -> Iterator[str]:
    yield title
    for finding in findings:
        yield f"  {finding.topic:<14} {finding.summary}"
        for problem in finding.problems:
            yield f"    {problem.severity + ':':<12} {problem.text}"
            yield f"    {'fix:':<12} {problem.fix}"
    yield ""
