import http.server
import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from huggingface_hub import constants, file_download
from safetensors.numpy import save_file

from gradwire.errors import DataError, SetupError
from gradwire.estimators.unet import encoder
from gradwire.graphs import load_all
from gradwire.models.resnet_unet import VARIANTS, ResNetUNet
from tests.estimators.encoders import features, write_encoder

IMAGE = np.random.RandomState(1).randn(48, 32, 3).astype(np.float32)

# For each stage of timm's own network on IMAGE: its mean, and its mean under weights of cos(index).
FROM_TIMM = [
    [1.585722, -2.8e-05],
    [2.712694, 0.007818],
    [1.455655, -0.003407],
    [1.474405, 0.011723],
]


def encoded(source, image):
    with tf.Graph().as_default(), tf.Session() as session:
        stages = ResNetUNet(VARIANTS["resnet18"], None).encode(tf.constant(image[None]))
        variables = {each.op.name[len("encoder/") :]: each for each in tf.global_variables()}
        weights = encoder.read_encoder(str(source), image.shape[2])
        encoder.require_fit(
            source, weights, {name: tuple(each.shape) for name, each in variables.items()}
        )
        load_all(session, [(each, weights[name]) for name, each in variables.items()])
        return [stage[0] for stage in session.run(stages)]


@pytest.mark.parametrize("channels", [1, 3])
def test_the_features_are_those_of_pytorchs_layout(tmp_path, channels):
    weights, image = write_encoder(tmp_path), IMAGE[..., :channels]
    expected = features(weights, np.broadcast_to(image, IMAGE.shape))
    for found, stage in zip(encoded(tmp_path, image), expected):
        np.testing.assert_allclose(found, stage, atol=1e-4 * stage.max())


def test_the_published_weights_give_timms_features():
    try:
        encoder.locate(encoder.PUBLISHED)
    except SetupError as error:
        pytest.skip(str(error))
    found = [
        [stage.mean(), np.mean(stage.ravel() * np.cos(np.arange(stage.size)))]
        for stage in encoded(encoder.PUBLISHED, IMAGE)
    ]
    np.testing.assert_allclose(found, FROM_TIMM, atol=1e-5)


def test_other_files_are_refused_by_name(tmp_path):
    weights, file = write_encoder(tmp_path), tmp_path / "model.safetensors"
    save_file({**weights, "layer1.2.conv1.weight": weights["layer1.0.conv1.weight"]}, str(file))
    with pytest.raises(DataError, match="not a ResNet-18 .* layer1/2/conv1/kernel"):
        encoded(tmp_path, IMAGE)
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(DataError, match=r"model\.safetensors: cannot be read"):
        encoded(file, IMAGE)
    with pytest.raises(DataError, match="there is no file"):
        encoded(tmp_path / "absent", IMAGE)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback that answers with its `status`, and notes each request's token."""

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.tokens.append(self.headers["Authorization"])
            self.send_error(server.status)

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.tokens, server.status = [], 503
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/{{revision}}/{{filename}}"
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_TOKEN", "made-up")
        yield server
        server.shutdown()


def cached(cache, name, revision):
    home = cache / f"models--{name.replace('/', '--')}"
    file = home / "snapshots" / revision / "model.safetensors"
    for path, text in ((file, ""), (home / "refs" / "main", revision)):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    return file


@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize("name", [encoder.PUBLISHED, "generated/resnet18"])
def test_the_cache_serves_when_the_hub_refuses(tmp_path, hub, name, status):
    hub.status = status
    with pytest.raises(SetupError, match=str(status)):
        encoder.locate(name)
    file = cached(tmp_path, name, "0" * 40)
    assert encoder.locate(name) == file and hub.tokens == ["Bearer made-up"] * 2


def test_the_pinned_revision_needs_no_request(tmp_path, hub):
    file = cached(tmp_path, encoder.PUBLISHED, "491b427b45c94c7fb0e78b5474cc919aff584bbf")
    assert encoder.locate(encoder.PUBLISHED) == file and not hub.tokens
