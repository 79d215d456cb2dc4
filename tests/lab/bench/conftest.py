import pytest


@pytest.fixture
def bench(folders, mcsd_command, tmp_path):
    (tmp_path / "prompts.json").write_text('["One", "Two", "Three"]')
    models = "--target-model", folders[0], "--draft-model", folders[1], "--dtype", "float32"
    return lambda *flags: mcsd_command(
        "bench", *models, "--datapath", tmp_path / "prompts.json", "--max-new-tokens", 8, *flags
    )
