"""`tilewise selftest`."""

import pytest

import tilewise as tw
from tests.support import msl
from tilewise import cli, library
from tilewise.tools import selftest


def report(capsys, *words):
    with pytest.raises(SystemExit) as ended:
        cli.main(["selftest", *words])
    printed = capsys.readouterr()
    return ended.value.code, printed.out + printed.err


def test_it_covers_the_library():
    assert set(library.__all__) - {"Cube"} <= selftest.CASES.keys()


def test_every_operation_agrees(device):
    faults = [
        (name, selftest.disagreement(case, device))
        for name, cases in selftest.CASES.items()
        for case in cases
    ]
    assert [each for each in faults if each[1]] == []


@pytest.fixture
def one_operation(monkeypatch):
    monkeypatch.setattr(selftest, "CASES", {"sobel": selftest.CASES["sobel"]})


def test_the_report_names_versions_and_devices(one_operation, webgpu, capsys):
    code, printed = report(capsys)
    assert code == 0
    for wanted in ("numpy ", "- cpu: ", "- webgpu: ", "| sobel", "Everything agrees."):
        assert wanted in printed


@pytest.mark.parametrize(
    ("wrong", "said"), [("precise::exp2(", "differ; at (0, 0"), ("precise::root(", "Rejected")]
)
def test_a_wrong_result_or_an_error_fails_it(one_operation, monkeypatch, capsys, wrong, said):
    class Faulty(msl.MslDevice):
        def compile(self, text, entry, arrays):
            return super().compile(text.replace("precise::sqrt(", wrong), entry, arrays)

    monkeypatch.setattr(selftest, "devices_to_test", lambda names: {"faulty": Faulty()})
    code, printed = report(capsys)
    assert code == 1
    assert "FAILED" in printed
    assert "- sobel on faulty, float32 70x264" in printed
    assert said in printed


def test_a_fault_of_the_cpus_own_fails_it(one_operation, monkeypatch, capsys):
    call = tw.Function.__call__
    monkeypatch.setattr(tw.Function, "__call__", lambda *args, **named: call(*args, **named) + 1)
    code, printed = report(capsys, "--device", "cpu")
    assert code == 1
    assert "- sobel on cpu, float32 70x264" in printed


def test_a_named_device_must_exist(webgpu, capsys):
    code, printed = report(capsys, "--device", "webgpu:99")
    assert code == 1
    assert "there is no webgpu:99" in printed
