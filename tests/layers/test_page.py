import inspect
import re
from pathlib import Path

import pytest

from workbench import layers

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs" / "layers.md").read_text()


def test_the_page_places_every_parameter_block():
    headers = list((ROOT.parent / "shared" / "seeds").glob("003_*"))
    if not headers:
        pytest.skip("rtp-llm's OpData.h is not beside the checkout")
    blocks = re.findall(r"struct (\w+)Params \{", headers[0].read_text())
    assert len(blocks) > 40 and [name for name in blocks if f"`{name}`" not in PAGE] == []


def test_the_page_lists_the_options_that_each_call_has():
    calls = re.findall(r"`(\w+)\(([^`]*=[^`]*)\)`", PAGE.partition("## Our kernels")[0])
    assert len(calls) > 20
    for name, listed in calls:
        parameters = inspect.signature(getattr(layers, name)).parameters.values()
        options = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        assert sorted(re.findall(r"(\w+)=", listed)) == sorted(options), name
