"""Flags and recipes."""

import pytest
from helpers import TINY, refusal

from common.command_line import Command
from common.errors import UsageError
from common.options import check_limits
from moco.checkpoints.migration import RECIPES
from moco.config.lincls import LinclsOptions
from moco.methods.table import METHODS, QueueOptions


def options(cls, line):
    return cls(**Command("", cls, common="", recipes=RECIPES).parse(line.split()).settings)


def test_the_references_defaults():
    shared = {"arch": "resnet50", "start_epoch": 0, "batch_size": 256, "momentum": 0.9, "print_freq": 10}
    pretraining = {
        "epochs": 200,
        "lr": 0.03,
        "schedule": (120, 160),
        "weight_decay": 1e-4,
        "moco_dim": 128,
        "moco_k": 65536,
        "moco_m": 0.999,
        "moco_t": 0.07,
        "mlp": False,
        "aug_plus": False,
        "cos": False,
    }
    assert vars(QueueOptions()).items() >= (shared | pretraining).items()
    assert vars(LinclsOptions()).items() >= (shared | {"epochs": 100, "schedule": (60, 80), "weight_decay": 0}).items()


def test_the_references_command_lines():
    launch = (
        "--dist-url tcp://localhost:10001 --dist-backend nccl --multiprocessing-distributed --world-size 1 "
        "--rank 0 --seed 3 --gpu 0"
    )
    got = options(
        QueueOptions,
        "-a resnet18 -j 4 -b 64 -p 5 --learning-rate .1 --wd 1e-5 --schedule 1 2 --mlp --moco-t=0.2 "
        f"--aug-plus --cos {launch} dir",
    )
    assert (got.arch, got.workers, got.batch_size, got.lr, got.weight_decay, got.schedule, got.moco_t, got.data) == (
        "resnet18",
        4,
        64,
        0.1,
        1e-5,
        (1, 2),
        0.2,
        "dir",
    )
    got = options(LinclsOptions, f"dir -e --pretrained a --resume b --lr 30.0 --start-epoch 2 {launch}")
    assert (got.evaluate, got.pretrained, got.resume, got.lr, got.start_epoch) == (True, "a", "b", 30, 2)


def test_flags_beat_the_file_and_the_file_beats_defaults():
    got = options(QueueOptions, "--moco-t 0.5 --no-cos --config mocov2")
    assert (got.moco_t, got.cos, got.mlp, got.lr) == (0.5, False, True, 0.03)


@pytest.mark.parametrize("path", sorted(RECIPES.folder.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_is_valid(path):
    is_probe = path.stem.endswith("lincls")
    settings = RECIPES.read(path, [LinclsOptions] if is_probe else [entry.options for entry in METHODS.values()])
    cls = LinclsOptions if is_probe else METHODS[settings.get("method", "queue")].options
    assert settings
    check_limits(cls, settings)
    assert vars(cls(**settings)).items() >= settings.items()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_reads_however_it_was_typed_and_saved(tmp_path, encoding):
    text = "# café\r\n--WD: 1e-4\r\nmoco-k:\t010\r\nmlp: Yes\r\nschedule: 1, 2\r\ndata: 2024\r\nepochs: 1e2\r\n"
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    expected = {"weight_decay": 1e-4, "moco_k": 10, "mlp": True, "schedule": (1, 2), "data": "2024", "epochs": 100}
    assert RECIPES.read(tmp_path / "r.yaml", [QueueOptions]) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", ["é", "ação", "Ünï 写真"])
def test_names_keep_their_letters(tmp_path, encoding, name):
    (tmp_path / "r.yaml").write_bytes(f"epochs: 3\ndata: photos/{name}\n".encode(encoding))
    assert RECIPES.read(tmp_path / "r.yaml", [QueueOptions])["data"] == f"photos/{name}"


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "Größe"), ("cp932", "写真"), ("utf-16-le", "a")])
def test_other_encodings_are_refused_and_never_guessed(tmp_path, encoding, name):
    (tmp_path / "r.yaml").write_bytes(f"data: photos/{name}\n".encode(encoding))
    with pytest.raises(UsageError, match="save it as UTF-8"):
        RECIPES.read(tmp_path / "r.yaml", [QueueOptions])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("moco_tt: 1", "unknown setting 'moco_tt'; did you mean moco_t?"),
        ("lr: 1\nlr: 2", "line 2: lr is set twice"),
        ("lr: 0,03", "--lr must be a number, not '0,03'"),
        ("epochs:", "--epochs needs a value"),
        ("lr: [1", "not valid YAML"),
        ("", "one `name: value` line"),
        ("- lr", "one `name: value` line"),
        ("lr: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_a_bad_recipe_is_named(tmp_path, capsys, text, cause):
    (tmp_path / "r.yaml").write_text(text)
    line = refusal(capsys, "pretrain", "--config", "r.yaml")
    assert "r.yaml" in line
    assert cause in line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--moco-tt 1", "unknown flag --moco-tt; did you mean --moco-t?"),
        ("--config mocov22", "did you mean mocov2?"),
        ("-a resnet81", "did you mean resnet18?"),
        ("--moco-m 2", "--moco-m must be at most 1"),
        ("--lr nan", "--lr must be a number"),
        ("--epochs 1.5", "whole number"),
        ("-b 64", "48 training images can't fill one batch of 64"),
        ("-b 7", "a batch of 7 can't be split"),
        ("--bn-groups 3", "can't fill --bn-groups 3"),
        ("--bn-groups 8", "can't fill --bn-groups 8"),
        ("--micro-batches 3 --bn-groups 2", "--micro-batches 3"),
        ("--world-size 2", "needs --rank"),
        ("--world-size 2 --rank 2", "rank 2 is outside"),
        ("--gpu 0", "--device is cpu"),
        ("--stop-grad-conv1", "is for a ViT"),
        ("--method qeueu", "did you mean queue?"),
        ("--no-predictor", "--predictor has no effect with --method queue"),
        ("--method v3 --bn-groups 2", "--bn-groups has no effect with --method v3"),
    ],
)
def test_bad_usage_gets_one_line_and_leaves_nothing(images, tmp_path, capsys, flags, cause):
    assert cause in refusal(capsys, "pretrain", images, *TINY, *flags.split())
    assert not any(tmp_path.iterdir())


def test_missing_and_empty_data(tmp_path, capsys):
    (tmp_path / "photos").mkdir()
    assert "no data given" in refusal(capsys, "pretrain")
    assert "no such folder or file: fotos; did you mean photos?" in refusal(capsys, "pretrain", "fotos")
    assert "no images in" in refusal(capsys, "pretrain", "photos")
    assert "no images in" in refusal(capsys, "pretrain", "--schedule", 1, "photos")
    assert "did you mean pretrain?" in refusal(capsys, "pretrian")
