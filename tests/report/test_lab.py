"""Drives JupyterLab in a real browser."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest

from workbench.report.notebooks import find_notebooks

PATIENCE_MS = 400_000


@pytest.fixture
def lab(tmp_path, need):
    """The address of `workbench lab` on copies of the notebooks, with a gap for the path."""
    need(find_spec("jupyterlab"), "jupyterlab")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token, home = secrets.token_hex(16), tmp_path / "home"
    options = [
        *(
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            f"--port={port}",
            "--expose-app-in-browser",
        ),
        *(
            f"--IdentityProvider.token={token}",
            f"--notebook-dir={tmp_path}",
            "--LabApp.news_url=None",
        ),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    private = {
        f"JUPYTER{name}_DIR": str(home / name) for name in ("_CONFIG", "_DATA", "LAB_WORKSPACES")
    }
    command = [sys.executable, "-m", "workbench", "lab", *options]
    with (tmp_path / "lab.log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | private)
    try:
        deadline = time.monotonic() + 120
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert server.poll() is None and time.monotonic() < deadline, (
                tmp_path / "lab.log"
            ).read_text()
            time.sleep(0.3)
        yield f"http://127.0.0.1:{port}/lab/tree/{{}}?token={token}"
    finally:
        server.terminate()
        server.wait(60)


@pytest.mark.parametrize("path", find_notebooks([]), ids=lambda path: path.stem)
def test_moving_a_control_changes_the_plot(path, page, lab, tmp_path):
    from playwright.sync_api import expect

    shutil.copy(path, tmp_path)
    page.set_default_timeout(PATIENCE_MS)
    page.goto(lab.format(path.name))
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    )
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => true)")
    assert page.locator("[data-mime-type='application/vnd.jupyter.error']").count() == 0

    panel = page.locator(".workbench-panel")
    picture, code = panel.locator("img"), panel.locator("pre")
    expect(code).to_contain_text("ranks=4", timeout=PATIENCE_MS)
    picture.scroll_into_view_if_needed()
    before = picture.screenshot()
    panel.locator(".widget-slider", has_text="ranks").locator(".noUi-handle").press("ArrowLeft")
    expect(code).to_contain_text("ranks=3", timeout=PATIENCE_MS)
    page.wait_for_function("document.querySelector('.workbench-panel img').complete")
    assert picture.screenshot() != before
