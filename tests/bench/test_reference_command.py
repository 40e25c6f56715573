import pytest
import typer
from typer.testing import CliRunner

from reports import measure
from workbench.experiments import find_experiment
from workbench.formats.results import reference_results

SWEEPS = {name: options for area in measure.SWEEPS.values() for name, options in area.items()}
METHOD = {"experiment", "contenders", "streams", "samples", "calls", "mode"}


def command(*words):
    app = typer.Typer()
    app.command()(measure.measure)
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.mark.parametrize("name", SWEEPS)
def test_each_sweep_has_the_points_of_its_stored_result(name):
    options, stored = SWEEPS[name], reference_results(name)
    record = find_experiment(options.get("experiment", name), studies=True)
    points = record.grid({key: value for key, value in options.items() if key not in METHOD})
    keys = [key for key in points[0] if key in stored]
    planned = {tuple(getattr(point[key], "name", point[key]) for key in keys) for point in points}
    assert planned == set(stored[keys].itertuples(index=False, name=None))
    known = {contender.name for contender in record.contenders}
    assert set(stored.contender) <= set(options.get("contenders", known)) <= known


def test_an_interrupted_run_resumes_after_its_last_result(tmp_path, monkeypatch):
    ran, broken = [], {"second"}

    def job(name):
        def run(settings):
            ran.append(name)
            if name in broken:
                raise KeyboardInterrupt
            measure.sweep(
                name, {"experiment": "broadcast", "backend": "cpu", "hidden": 8}, settings
            )

        return run

    jobs = {name: job(name) for name in ("first", "second", "third")}
    monkeypatch.setattr(measure, "AREAS", {"area": jobs})
    assert command("--out", tmp_path).exit_code
    assert [path.name for path in tmp_path.glob("*.json")] == ["first.json"]
    assert command("--out", tmp_path, "--restart").exit_code
    broken.clear()
    assert "Resuming with 2 of 3" in command("area", "--out", tmp_path).output
    assert ran == ["first", "second"] * 2 + ["second", "third"]
    assert sorted(path.stem for path in tmp_path.iterdir()) == list(jobs)


def test_what_cannot_be_measured_is_named(tmp_path):
    assert "needs --latencies" in command("estimates", "--out", tmp_path).output
    refused = command("helics", "--out", tmp_path)
    assert refused.exit_code == 2 and "'helics' is no result" in refused.output
