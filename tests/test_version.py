from pathlib import Path

import pytest
import yaml

import sbs_decode
from sbs_decode.cli import main


def test_the_command_and_the_citation_name_the_packages_version(capsys):
    citation = yaml.safe_load((Path(__file__).parents[1] / "CITATION.cff").read_text(encoding="utf-8"))
    assert citation["version"] == sbs_decode.__version__
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"sbs-decode {sbs_decode.__version__}\n"
