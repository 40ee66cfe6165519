import shutil
from pathlib import Path

import pytest

from tests.app.running import Project


@pytest.fixture
def project(tmp_path):
    shutil.copytree(Path(__file__).parent / "project", tmp_path / "project")
    return Project(tmp_path / "project")


@pytest.fixture
def nodes(project):
    return [project, Project(shutil.copytree(project.path, project.path.with_name("second")))]
