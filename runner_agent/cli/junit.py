"""A run's report as JUnit XML: a suite for each job id, and a case for each row."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from runner_agent.files import atomic_write

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_OUTCOMES = {
    "failure": "failure",
    "timed_out": "failure",
    "cancelled": "error",
    "skipped": "skipped",
    "planned": "skipped",
}


def write_junit(path: Path, document: dict[str, Any]) -> None:
    """From the JSON document, so that both hold the same, masked the same."""
    root = _element(None, "testsuites", name=document["name"], **_totals(document["jobs"]))
    for job_id in dict.fromkeys(job["id"] for job in document["jobs"]):
        rows = [job for job in document["jobs"] if job["id"] == job_id]
        suite = _element(root, "testsuite", name=job_id, **_totals(rows))
        for job in rows:
            case = _element(suite, "testcase", classname=job_id, name=job["name"], time=job["seconds"])
            properties = _element(case, "properties")
            for key in ("gpus", "isolation", "no_gpu", "log"):
                value = ",".join(job[key]) if key == "gpus" else job[key]
                _element(properties, "property", name=key, value="" if value is None else value)
            if outcome := _OUTCOMES.get(job["status"]):
                _element(case, outcome, type=job["status"], message=job["reason"])
            if notes := [f"{item['level']}: {item['message']}" for item in job["annotations"]]:
                _element(case, "system-out").text = _NOT_XML.sub("?", "\n".join(notes))
    ElementTree.indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n")


def _totals(jobs: list[dict[str, Any]]) -> dict[str, Any]:
    outcomes = [_OUTCOMES.get(job["status"]) for job in jobs]
    return {
        "tests": len(jobs),
        "failures": outcomes.count("failure"),
        "errors": outcomes.count("error"),
        "skipped": outcomes.count("skipped"),
        "time": round(sum(job["seconds"] for job in jobs), 3),
    }


def _element(parent: ElementTree.Element | None, tag: str, **attributes: object) -> ElementTree.Element:
    element = ElementTree.Element(
        tag, {key: _NOT_XML.sub("?", str(value)) for key, value in attributes.items()}
    )
    if parent is not None:
        parent.append(element)
    return element
