"""A flow with a coupling, from `train` to `sample`."""

from PIL import Image

from tests.cli.jobs import result_in, succeed

TINY = (
    *("image_size=4", "filters=4", "column_steps=1", "channel_steps=0", "inner_column_steps=0"),
    *("dequant_steps=0", "context_blocks=0", "held_out_patches=3", "report_samples=0"),
)


def test_a_flow_inverts_and_its_samples_do_not_depend_on_the_rank_count(tmp_path):
    flags = ("--model-dir", tmp_path / "job", "--np")
    succeed("--model", "flow", "--compressor", "topk", "--steps", 2, *flags, 1, "--set", *TINY)
    metrics = result_in(tmp_path / "job")["metrics"]
    assert 0 < metrics["bits_per_dim"] < 30 and metrics["inversion_error"] < 1e-3
    for ranks in (1, 2):
        succeed("sample", *flags, ranks, "--count", 5, "--out", tmp_path / f"{ranks}.png")
    one, two = (Image.open(tmp_path / f"{ranks}.png") for ranks in (1, 2))
    assert one.tobytes() == two.tobytes() and len(set(one.getdata())) > 20
