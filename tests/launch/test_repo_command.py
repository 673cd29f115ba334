from pathlib import Path

from beamwright.cli import main

CORE_CONFIG = Path("tensorrt_llm/config.pbtxt")


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_by_default_it_writes_the_checked_in_repository(tmp_path):
    assert main(["repo", str(tmp_path / "new" / "models")]) == 0
    checked_in = contents(Path(__file__).parents[2] / "model_repository")
    written = contents(tmp_path / "new" / "models")
    assert CORE_CONFIG in written
    assert written.items() <= checked_in.items()


def test_other_models_stay_and_a_second_run_is_harmless(tmp_path):
    write(tmp_path / "mine" / "config.pbtxt", "mine")
    assert main(["repo", str(tmp_path)]) == 0
    first = contents(tmp_path)
    assert main(["repo", str(tmp_path)]) == 0
    assert contents(tmp_path) == first
    assert first[Path("mine/config.pbtxt")] == b"mine"


def test_a_file_that_differs_stops_all_writing(tmp_path, capsys):
    write(tmp_path / CORE_CONFIG, "theirs")
    assert main(["repo", str(tmp_path)]) == 1
    assert str(CORE_CONFIG) in capsys.readouterr().err
    assert contents(tmp_path) == {CORE_CONFIG: b"theirs"}


def test_force_replaces_a_link_and_not_its_target(tmp_path):
    models = tmp_path / "models"
    write(tmp_path / "original", "theirs")
    write(models / "tensorrt_llm" / "1" / "rank0.engine", "engine")
    (models / CORE_CONFIG).symlink_to(tmp_path / "original")
    assert main(["repo", str(models), "--force"]) == 0
    assert "tensorrt_llm" in (models / CORE_CONFIG).read_text()
    assert (tmp_path / "original").read_text() == "theirs"
    assert (models / "tensorrt_llm" / "1" / "rank0.engine").read_text() == "engine"


def test_folders_become_absolute_and_hub_names_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    assert main(["repo", "models", "--model=weights", "--draft-model=org/draft"]) == 0
    config = (tmp_path / "models" / CORE_CONFIG).read_text()
    assert f'"{tmp_path / "weights"}"' in config
    assert '"org/draft"' in config


def test_a_file_in_place_of_the_folder_is_one_line(tmp_path, capsys):
    write(tmp_path / "file", "text")
    assert main(["repo", str(tmp_path / "file")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "Not a directory" in line


def test_a_relative_folder_must_exist(tmp_path, capsys):
    assert main(["repo", str(tmp_path), "--model=./nothing"]) == 1
    assert "no folder ./nothing" in capsys.readouterr().err
