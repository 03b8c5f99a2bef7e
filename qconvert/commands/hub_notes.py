"""Adding what happened on the Hub to a command's report."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import ParamSpec, TypeVar

from qconvert.checkpoint import hub
from qconvert.errors import QConvertError
from qconvert.reports.report import Report

Arguments = ParamSpec("Arguments")
AnyReport = TypeVar("AnyReport", bound=Report)


def with_hub_notes(command: Callable[Arguments, AnyReport]) -> Callable[Arguments, AnyReport]:
    """Run a command in one `hub.session`. Its notes also go on an error, since a missing file may be the cause."""

    @wraps(command)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> AnyReport:
        with hub.session() as notes:
            try:
                report = command(*args, **kwargs)
            except QConvertError as error:
                for note in notes:
                    error.add_note(note)
                raise
        return replace(report, notes=[*notes, *report.notes]) if notes else report

    return run
