"""The Rust tests are kept from real buckets by the same settings as the Python tests."""

import os
import re

from support.commands import ROOT


def test_cargo_and_pytest_force_the_same_settings():
    text = (ROOT / ".cargo/config.toml").read_text()
    forced = dict(re.findall(r'(\w+) = { value = "(.*)", force = true }', text))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED"):
        assert os.environ[name] == forced[name]
    assert forced["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
