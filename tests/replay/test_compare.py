"""Replay reports each kind of change, and no change in the mere spelling of keys."""

import pytest

from tests.replay import compare

BEFORE = {"a": [["blur", "text", "key"]], "b": [["blur", "text", "key"]]}


@pytest.mark.parametrize(
    ("after", "reported"),
    [
        ({"a": [["blur", "text", "new"]], "b": [["blur", "text", "new"]]}, "0 texts and 0 keys"),
        ({"a": [["blur", "edit", "key"]], "b": [["blur", "text", "key"]]}, "+edit"),
        ({"a": [["blur", "text", "key"]], "b": [["blur", "text", "own"]]}, "Key joins other"),
        ({"a": [["blur", "text", "key"]]}, "Plans nothing now: b"),
    ],
)
def test_what_is_reported(after, reported, monkeypatch, capsys):
    monkeypatch.setattr(compare, "lines_of", lambda digest: [digest])
    assert bool(compare.report(BEFORE, after)) == (reported != "0 texts and 0 keys")
    assert reported in capsys.readouterr().out
