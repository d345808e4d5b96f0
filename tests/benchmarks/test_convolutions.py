"""The layers that `bench convolutions` times."""

from benchmarks.convolutions import Layer, image_layers, text_and_sound_layers


def test_layers_are_read_from_a_networks_graph():
    layers = list(image_layers("VGG16"))
    assert len(layers) == 13
    assert layers[0] == Layer((2, 224, 224, 3), (3, 3, 3, 64), (1, 1), "SAME")
    assert next(image_layers("alexnet_v2")).strides == (4, 4)


def test_the_table_has_fifteen_networks_for_text_and_sound():
    networks = dict(text_and_sound_layers())
    assert len(set(networks.values())) == 15
    assert networks[Layer((8, 56, 128, 1), (3, 128, 1, 128), (1, 1), "VALID")] == "TextCNN"
