import pytest

from sb3_ais import AISDQN, AISPPO, PlannedAgent, record
from sb3_ais.cli import main
from sb3_ais.training import course
from tests.toys import Cue


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize(
    ("flags", "cls"), [("--gradient-steps 20", AISDQN), ("--method imitate", AISPPO), ("--method plan", PlannedAgent)]
)
def test_a_dataset_becomes_an_agent(flags, cls, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(course, "LOOK_ROWS", (1, 1))
    words = ["offline", "cue-v0", "-o", str(tmp_path / "agent.zip"), *flags.split()]
    with pytest.raises(SystemExit):
        main(words)
    assert "cue-v0 not found" in capsys.readouterr().err
    record(None, Cue(1), 40, seed=0).to_minari("cue-v0")
    main(words)
    assert f"{cls.__name__}.load" in capsys.readouterr().out
    assert cls.load(tmp_path / "agent.zip").predict(Cue().reset()[0])[0] in (0, 1)
