from pathlib import Path

import pytest


@pytest.fixture
def local_tasks(monkeypatch, tmp_path):
    """Works in the folder of task files, with the datasets library offline."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.chdir(Path(__file__).parent / "tasks")
